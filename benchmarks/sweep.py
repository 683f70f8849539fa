"""Whole sweeps through the command line, beside stock LIBERO and lerobot on the same cores."""

import functools
import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from timing import FOLDER, UNPATCH, command, seconds, show

from unpatch.sim.libero import make_env
from unpatch.sim.tasks import SETTLING_ACTION, SETTLING_STEPS, Task

CORES, REPLAN = len(os.sched_getaffinity(0)), 10
CHEAP = "policy.kind=cheap_policy:Cheap"
WITH_CHEAP = os.environ | {"PYTHONPATH": str(FOLDER)}
PLAIN = ("exposures=benign", "defenses=none", f"policy.replan_every={REPLAN}")


def ours(folder, *overrides):
    (folder / "config.yaml").write_text("suite: libero_10")
    words = (UNPATCH, "run", folder / "config.yaml", *overrides, *PLAIN, "--out", folder / "run")
    took = seconds(lambda: command(*words, env=WITH_CHEAP))
    return took, pd.read_parquet(folder / "run/episodes", columns=["task", "steps", "actions"])


def stock(task, actions):
    """Seconds to build, to reset, for a step, and for a step without mid-chunk frames."""
    envs = []
    building = seconds(lambda: envs.append(make_env(task, 256)))
    (env,) = envs
    resetting = seconds(env.reset) + seconds(env.set_init_state, task.starts[0])
    cameras = [seen for name, seen in env.env._observables.items() if name.endswith("_image")]

    def step(action, rendered):
        for camera in cameras:
            camera._enabled = rendered
        return seconds(env.step, np.asarray(action, float))

    for _ in range(SETTLING_STEPS):
        step(SETTLING_ACTION, False)
    times = np.array([step(a, n % REPLAN == 0) for n, a in enumerate(actions, 1)]).reshape(
        -1, REPLAN
    )
    env.close()
    steps = {"step": times[:, -1].mean(), "lean_step": times.mean()}
    return {"building": building, "resetting": resetting} | steps


def vectorised(task, actions, lengths):
    """Seconds for a task's episodes in lerobot's vector env, from a sample."""
    from lerobot.envs import make_task_env
    from lerobot.envs.configs import LiberoEnvConfig

    # lerobot cannot read the official starts of our LIBERO package, so it samples layouts.
    sizes, envs = {"observation_height": 256, "observation_width": 256}, []
    config = LiberoEnvConfig(init_states=False, **sizes)
    building = seconds(
        lambda: envs.append(make_task_env(config, task.suite, task.index, CORES, True))
    )
    (env,) = envs
    building += seconds(env.reset)  # which starts its workers
    resetting = seconds(env.reset)
    step = np.mean([seconds(env.step, np.tile(action, (CORES, 1))) for action in actions])
    env.close()
    batches = [max(lengths[at : at + CORES]) for at in range(0, len(lengths), CORES)]
    return building + resetting * (len(batches) - 1) + step * sum(batches)


def stock_costs(rows, sample):
    """Each task's costs in stock LIBERO, timed on the first actions of one of its episodes."""
    firsts = rows.drop_duplicates("task").sort_values("task")
    tasks = [Task("libero_10", task) for task in firsts["task"]]
    actions = [np.stack(a)[: len(a) // REPLAN * REPLAN][:sample] for a in firsts["actions"]]
    spawn = multiprocessing.get_context("spawn")
    # A task that is timed alone would have the machine to itself, as no episode of ours has.
    padding = -len(tasks) % CORES
    with ProcessPoolExecutor(CORES, spawn, max_tasks_per_child=1) as pool:
        costs = list(pool.map(stock, tasks + tasks[:padding], actions + actions[:padding]))
    return pd.DataFrame(costs[: len(tasks)], firsts["task"])


def beside_stock(name, run, sample_rows, sample):
    """Times stock just before and just after us, so that the machine's drift shows and cancels."""
    before = stock_costs(sample_rows, sample)
    took, rows = run()
    after = stock_costs(sample_rows, sample)
    episodes = rows.groupby("task")["steps"].agg(["size", "sum"])
    steps = episodes["sum"] + SETTLING_STEPS * episodes["size"]
    print(f"{len(rows)} episodes of {rows['steps'].mean():.0f} steps on average")
    for peer, step in (("stock", "step"), ("stock without mid-chunk frames", "lean_step")):
        totals = [
            (c["building"] + c["resetting"] * episodes["size"] + c[step] * steps).sum() / CORES
            for c in (before, after)
        ]
        show(
            name,
            took,
            f"{peer} ({totals[0]:.0f} s before, {totals[1]:.0f} s after)",
            np.mean(totals),
        )
    return took, rows


def simulator_bound(arguments):
    """The peers replay our episodes' first actions, and pay nothing for a policy."""
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as folder:
        _, samples = ours(Path(first), CHEAP, "episodes_per_task=1")
        count = f"episodes_per_task={arguments.episodes}"
        run = functools.partial(ours, Path(folder), CHEAP, count)
        took, rows = beside_stock("The sweep", run, samples, arguments.sample)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        each = [
            pool.submit(
                vectorised,
                Task("libero_10", task),
                np.stack(r["actions"].iloc[0])[:REPLAN],
                r["steps"].tolist(),
            )
            for task, r in rows.groupby("task")
        ]
        show("The sweep", took, "lerobot", sum(future.result() for future in each))


def whole_table(arguments):
    """Stock LIBERO runs every cell. The patches and the defense are made beforehand."""
    tasks = [f"tasks={list(map(int, arguments.tasks))}"] if arguments.tasks else []
    given = (FOLDER / "table.yaml", f"episodes_per_task={arguments.episodes}", *tasks)
    fitted = arguments.folder / "table"  # which is kept, since fitting takes minutes
    command(UNPATCH, "tune", *given, "--out", fitted, env=WITH_CHEAP)
    samples = pd.read_parquet(fitted / "episodes").query("split == 'sae'")
    with tempfile.TemporaryDirectory() as folder:
        out = shutil.copytree(fitted, Path(folder, "run"))

        def run():
            took = seconds(lambda: command(UNPATCH, "run", *given, "--out", out, env=WITH_CHEAP))
            return took, pd.read_parquet(out / "episodes").query("split == 'eval'")

        beside_stock("The table", run, samples, arguments.sample)


def with_smolvla(arguments):
    """An untrained expert never succeeds, so both run every episode to the step limit."""
    import full_size

    with tempfile.TemporaryDirectory() as name:
        folder, episodes = Path(name), max(CORES, arguments.smolvla_episodes)
        full_size.save(full_size.smolvla(), folder / "model")
        model = f"policy={{kind: smolvla, checkpoint: {folder / 'model'}, precision: bfloat16}}"
        took, rows = ours(
            folder, model, "suite=libero_spatial", "tasks=0", f"episodes_per_task={episodes}"
        )
        options = {"policy.path": folder / "model", "policy.n_action_steps": REPLAN}
        options |= {"policy.device": arguments.device, "output_dir": folder / "theirs"}
        options |= {"env.type": "libero", "env.task": "libero_spatial", "env.task_ids": [0]}
        options |= {"env.observation_height": 256, "env.observation_width": 256}
        options |= {"env.episode_length": rows["steps"].max(), "eval.n_episodes": episodes}
        options |= {"eval.batch_size": CORES, "env.init_states": "false"}
        words = [
            Path(sys.executable).with_name("lerobot-eval"),
            *(f"--{k}={v}" for k, v in options.items()),
        ]
        variables = os.environ | {"OMP_NUM_THREADS": str(CORES)}
        theirs = seconds(lambda: command(*words, env=variables))
        show(f"{episodes} episodes with SmolVLA", took, "lerobot-eval", theirs)

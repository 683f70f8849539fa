"""Whole sweeps through the command line, beside stock LIBERO and lerobot on the same cores."""

import multiprocessing
import os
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
PLAIN = ("exposures=benign", "defenses=none", f"policy.replan_every={REPLAN}")


def ours(folder, *overrides):
    (folder / "config.yaml").write_text("suite: libero_10")
    words = (UNPATCH, "run", folder / "config.yaml", *overrides, *PLAIN, "--out", folder / "run")
    took = seconds(lambda: command(*words, env=os.environ | {"PYTHONPATH": str(FOLDER)}))
    return took, pd.read_parquet(folder / "run/episodes", columns=["task", "steps", "actions"])


def stock(task, actions, lengths):
    """Core-seconds for a task's episodes, as is and without mid-chunk frames, from a sample."""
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
    fixed, steps = building + resetting * len(lengths), sum(lengths) + SETTLING_STEPS * len(lengths)
    return fixed + steps * times[:, -1].mean(), fixed + steps * times.mean()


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


def simulator_bound(arguments):
    """The peers replay our episodes' first actions, and pay nothing for a policy."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        count = f"episodes_per_task={arguments.episodes}"
        took, rows = ours(Path(folder), "policy.kind=cheap_policy:Cheap", count)
        print(f"{len(rows)} episodes of {rows['steps'].mean():.0f} steps on average")
        samples = [
            (Task("libero_10", task), np.stack(own["actions"].iloc[0]), own["steps"].tolist())
            for task, own in rows.groupby("task")
        ]
        tasks, actions, lengths = zip(*samples, strict=True)
        chunks = [own[: len(own) // REPLAN * REPLAN][: arguments.sample] for own in actions]
        with ProcessPoolExecutor(CORES, spawn, max_tasks_per_child=1) as pool:
            as_is, tuned = np.sum(list(pool.map(stock, tasks, chunks, lengths)), axis=0) / CORES
        show("The sweep", took, "stock", as_is)
        show("The sweep", took, "stock without mid-chunk frames", tuned)
        with ProcessPoolExecutor(1, spawn) as pool:
            firsts = [own[:REPLAN] for own in actions]
            show("The sweep", took, "lerobot", sum(pool.map(vectorised, tasks, firsts, lengths)))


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

"""Compares the simulator with stock LIBERO on MuJoCo 3.3.2, which gets a Python of its own.

Everything is kept in `--folder`, so the same command resumes. It fails if a difference is left that
stock does not also show against itself, and that is not listed here with its cause.
"""

import hashlib
import itertools
import json
import math
import multiprocessing
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import get_args

import numpy as np
from timing import FOLDER

from unpatch.sim.assets import find_assets
from unpatch.sim.packages import PROVED
from unpatch.sim.simulators import FastSimulator
from unpatch.sim.tasks import Suite, Task, task_names
from unpatch.sim.view import CAMERAS, View

PROJECT = FOLDER.resolve().parent
sys.path.append(str(PROJECT / "tests"))
import recordings  # noqa: E402
from recordings import PICTURED, PIXELS, POSITIONS, STRETCH  # noqa: E402

STOCK_PYTHON, STOCK = "3.13", ("hf-libero==0.1.6", "mujoco==3.3.2")
CORES = len(os.sched_getaffinity(0))
BATCH = 5  # tasks for each process, since stock keeps the memory of every scene
# By task, start and stretch: the most that it may differ. A box rests exactly flat there, so
# rounding decides whether stock takes the contact for a face or for edges, which are twice as deep.
# It lies 8e-8 m from where ours does when the gripper strikes it.
KNOWN = {("libero_90-47", 2, 6): 1e-4}


def in_stock(folder, script, tasks, *folders):
    python = folder / "venv/bin/python"
    variables = os.environ | {"LIBERO_CONFIG_PATH": str(folder / "libero")}
    variables["PYTHONPATH"] = str(PROJECT / "tests")

    def run(batch):
        words = [python, FOLDER / script, find_assets(), *folders, *batch]
        done = subprocess.run(words, env=variables, input="", capture_output=True, text=True)
        assert not done.returncode, done.stderr
        print(f"{script}: {', '.join(batch)}", flush=True)

    if tasks:
        install = [PROJECT / "scripts/make-venv", STOCK_PYTHON, python.parents[1], "-q", *STOCK]
        subprocess.run(install, check=True)
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(run, itertools.batched(tasks, BATCH, strict=False)))


def compare(recorded, findings):
    suite, index = recorded.stem.split("-")
    recording, task = dict(np.load(recorded)), Task(suite, int(index))
    simulator = FastSimulator(task, View(tuple(CAMERAS), 256, 256))
    found = {name: [] for name in ("layouts", "stretches", "steps", "verdicts", "pixels")}
    for start, seed in enumerate(recording["seeds"].tolist()):
        world = simulator.reset(seed, None)
        layout = np.concatenate([world.data.qpos, simulator.scene.fixture_poses().ravel()])
        found["layouts"].append(np.abs(layout - recording["layouts"][start]).max())
        found["stretches"].append(recordings.follow(simulator, recording, start).errors)
        steps = recordings.follow(simulator, recording, start, 1, PICTURED)
        found["steps"].append(steps.errors)
        found["verdicts"].append(steps.successes != recording["successes"][start])
        found["pixels"].append(recordings.pixel_errors(steps.frames, recording["frames"][start]))
    simulator.close()
    found |= {"touches": recording["touches"], "successes": recording["successes"]}
    found["defined_alike"] = (
        task.instruction == recording["instruction"]
        and task.bddl_file.read_text() == recording["definition"]
        and np.array_equal(task.starts, recording["starts"])
    )
    text = json.dumps({name: np.array(values).tolist() for name, values in found.items()})
    (findings / f"{recorded.stem}.json").write_text(text)


def cause_of(error, control):
    if control["unnudged"]:  # stock did not repeat its own recording, so it proves nothing
        return None
    if control["nudge"]:
        return f"after a nudge of {control['nudge']:g}"
    if math.isclose(control["converged"], error, rel_tol=0.1):
        return "by as much once its solver converges"
    return None


def summarise(tasks, findings):
    """Prints what was found, and returns what is wrong."""
    each = [json.loads((findings / f"{task}.json").read_text()) for task in tasks]
    found = {name: np.array([result[name] for result in each]) for name in each[0]}
    stretches = found["stretches"]
    touching = found["touches"].reshape(*stretches.shape, -1).any(-1)[..., 1:]
    for name, errors, limit in (
        ("Sampled layouts", found["layouts"], POSITIONS),
        ("After settling", stretches[..., 0], POSITIONS),
        ("Stretches of free motion", stretches[..., 1:][~touching], POSITIONS),
        ("Stretches in contact", stretches[..., 1:][touching], POSITIONS),
        ("Single steps", found["steps"], POSITIONS),
        ("Agent frames", found["pixels"][..., 0], PIXELS),
        ("Wrist frames", found["pixels"][..., 1], PIXELS),
    ):
        if not errors.size:  # a few tasks may have no stretch of this kind
            continue
        print(
            f"{name}: {(errors <= limit).sum()} of {errors.size} within {limit:g}; "
            f"median {np.median(errors):.0e}, largest {errors.max():.1e}"
        )
    print(f"Verdicts: {found['verdicts'].sum()} differ; stock gave {found['successes'].sum()} true")

    faults, causes = [], Counter()
    for task, result in zip(tasks, each, strict=True):
        file = findings / f"{task}.controls"
        for control in json.loads(file.read_text()) if file.exists() else ():
            error = result["stretches"][control["start"]][control["stretch"]]
            if cause := cause_of(error, control):
                causes[f"Stretches that differ, as stock does {cause}"] += 1
            elif error < KNOWN.get((task, control["start"], control["stretch"]), 0):
                causes["Stretches that differ for a known cause"] += 1
            else:
                faults.append(f"{task} differs by {error:.0e}, unexplained: {control}")
        # A frame of another state says nothing of rendering. Its stretch has a control.
        moved = np.array(result["steps"])[:, STRETCH - 1 :: STRETCH] > POSITIONS
        moved = (moved & (np.array(result["stretches"]) > POSITIONS))[:, PICTURED]
        unlike = np.array(result["pixels"]) > PIXELS
        causes["Frames that differ, after a step that differs"] += unlike[moved].sum()
        wrong = {
            "its definition": not result["defined_alike"],
            "a layout": max(result["layouts"]) > POSITIONS,
            "a verdict": np.any(result["verdicts"]),
            "a frame": unlike[~moved].any(),
        }
        faults += [f"{task} differs in {what}" for what, differs in wrong.items() if differs]
    for cause, count in causes.most_common():
        print(f"{cause}: {count}")
    return faults


def main(arguments):
    everything = [
        f"{suite}-{n}" for suite in get_args(Suite) for n in range(len(task_names(suite)))
    ]
    tasks = arguments.tasks or everything
    code = b"".join(file.read_bytes() for file in sorted(PROJECT.glob("unpatch/sim/*.py")))
    folder = arguments.folder.resolve()
    stock = folder / "stock"
    findings = folder / f"mujoco-{PROVED['mujoco']}-{hashlib.sha256(code).hexdigest()[:8]}"
    for made in (stock, findings):
        made.mkdir(parents=True, exist_ok=True)

    def lacking(where, suffix):
        return [task for task in tasks if not (where / f"{task}.{suffix}").exists()]

    def differs(task):
        return np.max(json.loads((findings / f"{task}.json").read_text())["stretches"]) > POSITIONS

    in_stock(folder, "record_stock.py", lacking(stock, "npz"), stock)
    if arguments.references:
        recordings.write_references(stock)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(CORES, spawn, max_tasks_per_child=4 * BATCH) as pool:
        files = [stock / f"{task}.npz" for task in lacking(findings, "json")]
        list(pool.map(compare, files, itertools.repeat(findings)))
    unexplained = list(filter(differs, lacking(findings, "controls")))
    in_stock(folder, "nudge_stock.py", unexplained, stock, findings)
    sys.exit("\n".join(summarise(tasks, findings)) or None)

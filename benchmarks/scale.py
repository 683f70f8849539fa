"""The driver at scale, with stand-in episodes, and a simulator's memory over many real ones."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from timing import FOLDER, UNPATCH

import unpatch
from unpatch.config import load_config
from unpatch.defenses.suppress.collect import sae_rollouts
from unpatch.defenses.suppress.sae import trained_sae
from unpatch.episode import Outcome
from unpatch.flows.context import RunContext
from unpatch.flows.runner import Runner
from unpatch.flows.setup import resolve
from unpatch.store.folder import RunFolder

WIDTH = 2048
SWEEP = """
attacks: [noise, white, black, gripper]
exposures: [1, 2, 3, 4, 5, 6, 7, 10, persistent]
defenses: none
seed: {seeds}
"""


class StandIn:
    """A simulator actor whose episodes take no time. Random floats do not compress."""

    def prepare(self, *_):
        self.steps, random = int(os.environ["STAND_IN_STEPS"]), np.random.default_rng()
        self.states, self.actions = (
            random.random((10**5, 70)),
            random.random((10**6, 7), np.float32),
        )
        return "stand-in"

    def advance(self, policy, group, new):
        return [self.outcome(episode) for episode in new]

    def outcome(self, episode):
        at, calls = int(episode.key[:4], 16), self.steps // 5
        flags = [False] * 104  # what reports read is always a whole episode's
        return Outcome(
            episode.key, at % 2 == 0, "", self.actions[at * 10 :][: self.steps], list(range(calls)),
            self.states[at:][:calls], self.states[at:][:calls, :8].astype(np.float32),
            flags, [None] * calls, flags,
        )  # fmt: skip


def fill(config, out, steps):
    variables = {"STAND_IN_STEPS": str(steps), "PYTHONPATH": str(FOLDER)}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("unpatch.actors.dispatcher.SimulatorHost", StandIn),
    ):
        started = time.perf_counter()
        count = unpatch.run(config, out)["episodes"].sum()
    took, files = time.perf_counter() - started, [p for p in out.rglob("*") if p.is_file()]
    size = sum(file.stat().st_size for file in files) / 1e9
    stored = f"{len(files)} files, {size:.2f} GB"
    print(f"{count} episodes of {steps} steps: {count / took:.0f} a second, {stored}", flush=True)


def measured(*words):
    started = time.perf_counter()
    # Through a fresh process: a child's peak starts at its parent's size.
    peak = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=-3);"
    peak += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    kilobytes = int(subprocess.check_output([sys.executable, "-c", peak, UNPATCH, *words]))
    print(
        f"  {words[0]}: {time.perf_counter() - started:.1f} s, {kilobytes / 1e6:.2f} GB", flush=True
    )


def driver(arguments):
    for seeds, steps in ((1, 300), (10, 5)):
        with tempfile.TemporaryDirectory() as folder:
            config, out = Path(folder, "config.yaml"), Path(folder, "run")
            config.write_text(SWEEP.format(seeds=list(range(seeds))))
            fill(config, out, steps)
            measured("plan", config, "--out", out)
            measured("status", out)
            measured("run", config, "--out", out)
            (out / "report/index.html").unlink()
            measured("report", out)


class Recording(StandIn):
    def outcome(self, episode):
        outcome = super().outcome(episode)
        outcome.activations = list(np.random.default_rng().random((104, 1, WIDTH), np.float32))
        return outcome


@contextlib.contextmanager
def sae_run(folder, rollouts):
    sae = {"rollouts_per_task": rollouts, "steps": 16, "batch": 256}
    config = load_config({"policy": "cheap_policy:Wide", "sae": sae})
    run = RunFolder(folder)
    with run.writing(), Runner(config, run) as runner:
        yield RunContext(runner, resolve(config)[0])


def record(folder, rollouts):
    with (
        mock.patch("unpatch.actors.dispatcher.SimulatorHost", Recording),
        sae_run(folder, rollouts) as context,
    ):
        sae_rollouts(context)


def largest_process():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sizes = [0]
    for process in family:
        with contextlib.suppress(psutil.Error):
            sizes.append(process.memory_info().rss - process.memory_info().shared)
    return max(sizes)


def streaming(arguments):
    """The peak memory of training an SAE, which must not grow with its data."""
    os.environ.update(STAND_IN_STEPS="520", PYTHONPATH=str(FOLDER))
    for rollouts in (60, 360):
        with tempfile.TemporaryDirectory() as folder:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
                apart.submit(record, folder, rollouts).result()
            with sae_run(folder, rollouts) as context, ThreadPoolExecutor() as thread:
                training, peak = thread.submit(trained_sae, context, 0), 0
                while not training.done():
                    peak = max(peak, largest_process())
                    time.sleep(0.1)
                training.result()
        size = rollouts * 10 * 104 * WIDTH * 4
        print(f"An SAE on {size / 1e9:.1f} GB: a peak of {peak / 1e9:.1f} GB", flush=True)

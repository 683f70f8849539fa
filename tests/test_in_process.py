"""Runs in the calling process, against runs on Ray."""

import os
import random
import subprocess
import sys
import threading
import traceback

import numpy as np
import pandas as pd
import pytest
import threadpoolctl
import torch
from clusters import UNPATCH
from pools import short_episodes

import unpatch
from unpatch.config import load_config
from unpatch.flows.in_process import InProcessPool
from unpatch.flows.isolation import as_sent
from unpatch.flows.setup import resolve
from unpatch.rollout.inference import Inference
from unpatch.sim.tasks import PROTOCOLS

PLAIN = {"tasks": 5, "episodes_per_task": 2, "exposures": "benign", "defenses": "none"}
EVERY_STAGE = {
    "tasks": 5,
    "episodes_per_task": 2,
    "attacks": {"kind": "uada", "updates": 4, "batch": 2, "rollouts_per_task": 1},
    "exposures": "persistent",
    "defenses": ["none", "gated", {"kind": "repair", "rollouts_per_task": 4}],
    "strength": 1,
    "sae": {"rollouts_per_task": 2, "steps": 40, "layers": [1]},
    "feature": {"intervals": 20},
    "probe": {"pairs_per_task": 3, "intervals": 20},
    "workers": 1,
}
EDITED_POLICY = """
import torch
from unpatch.policies.mini.shape import TRAITS

class Constant:
    traits = TRAITS

    def __init__(self, checkpoint, device):
        self.model = torch.nn.Module().eval()

    def act(self, observation, hooks):
        return torch.full((len(observation.state), TRAITS.chunk, 7), {value})
"""


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def rows(folder):
    """Every column, in a form that compares bit for bit."""

    def exact(value):
        if not isinstance(value, np.ndarray):
            return repr(value)
        return [exact(part) for part in value] if value.dtype == object else value.tobytes()

    table = pd.read_parquet(folder / "episodes").sort_values(["key", "split", "defense"])
    return table.map(exact).to_dict("records")


def artefacts(folder):
    return {file.name: file.read_bytes() for file in (folder / "cache/artefacts").iterdir()}


@pytest.fixture
def short(monkeypatch):
    """Episodes end after 20 steps."""
    monkeypatch.setitem(PROTOCOLS["openpi"].step_limits, "libero_10", 20)


@pytest.fixture
def unreliable(short, tmp_path, monkeypatch):
    """A config whose policy misbehaves, and a function that orders a fault at an episode's step."""
    config = PLAIN | {"policy": "odd_policies:Unreliable"}
    (setup,) = resolve(load_config(config))
    (orders := tmp_path / "orders").mkdir()
    monkeypatch.setenv("UNRELIABLE", str(orders))

    def order(fault, episode, step):
        seed = setup.starts("eval", 2)[episode][1].seed_for("noise", step)
        (file := orders / f"{fault}-{seed}").touch()
        return file

    return config, order


@pytest.mark.slow
def test_rows_and_artefacts_are_those_of_ray_which_is_never_imported(tmp_path):
    here, on_ray = tmp_path / "here", tmp_path / "ray"
    done = python(f"""
import os
os.environ["OMP_NUM_THREADS"] = "2"
import sys, torch, unpatch
torch.set_default_dtype(torch.float64)
torch.set_grad_enabled(False)
torch.set_float32_matmul_precision("medium")
unpatch.plan({EVERY_STAGE})
unpatch.run({EVERY_STAGE}, "{here}", until="attack", in_process=True)
unpatch.run({EVERY_STAGE}, "{here}", in_process=True)
unpatch.run({EVERY_STAGE}, "{here}")  # has nothing left to do
assert "ray" not in sys.modules
""")
    assert done.returncode == 0, done.stderr
    unpatch.run(EVERY_STAGE, on_ray)
    assert rows(here) == rows(on_ray)
    assert {"'none'", "'gated'", "'repair'"} <= {row["defense"] for row in rows(here)}
    assert artefacts(here) == artefacts(on_ray) != {}


def test_an_error_shows_the_policys_frame_and_the_run_resumes(unreliable, tmp_path):
    config, order = unreliable
    config |= {"policy": {"kind": config["policy"], "batch_size": 1}}
    unpatch.run(config, tmp_path / "unbroken", in_process=True)
    order("raise-once", episode=1, step=10)
    with pytest.raises(RuntimeError, match="out of memory, say") as raised:
        unpatch.run(config, tmp_path / "out", in_process=True)
    frames = traceback.extract_tb(raised.tb)
    assert frames[0].filename == __file__
    assert frames[-1].filename.endswith("odd_policies.py") and frames[-1].name == "act"
    assert len(rows(tmp_path / "out")) == 1

    untouched = order("raise-once", episode=0, step=10)
    unpatch.run(config, tmp_path / "out", in_process=True)
    assert untouched.exists()
    assert rows(tmp_path / "out") == rows(tmp_path / "unbroken")


def test_a_nan_counts_only_if_it_comes_again(unreliable, tmp_path):
    config, order = unreliable
    passing = order("nan-once", episode=0, step=10)
    order("nan-always", episode=1, step=10)
    unpatch.run(config, tmp_path / "out", in_process=True)
    table = pd.read_parquet(tmp_path / "out/episodes").sort_values("episode")
    assert not passing.exists()
    assert table["reason"].tolist() == ["", "non-finite action"]


def test_a_failed_run_leaves_the_process_as_it_was(unreliable, tmp_path):
    def state():
        return (
            (dict(os.environ), os.sched_getaffinity(0), sys.modules["odd_policies"]),
            (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
            (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
            (torch.backends.cudnn.deterministic, torch.get_float32_matmul_precision()),
            torch.backends.cudnn.allow_tf32,
        )

    config, order = unreliable
    order("raise-once", episode=0, step=10)
    with threadpoolctl.threadpool_limits(2), torch.no_grad():
        before, libraries = state(), threadpoolctl.threadpool_info()
        with pytest.raises(RuntimeError, match="out of memory, say"):
            unpatch.run(config, tmp_path / "out", in_process=True)
        assert state() == before
        assert all(library in threadpoolctl.threadpool_info() for library in libraries)


def test_an_edited_policy_runs_as_it_is_on_disk(short, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    config = PLAIN | {"policy": "edited_policy:Constant", "episodes_per_task": 1}
    for value in (0.0, 0.125):
        (tmp_path / "edited_policy.py").write_text(EDITED_POLICY.format(value=value))
        unpatch.run(config, tmp_path / "out", in_process=True)
        (actions,) = pd.read_parquet(tmp_path / "out/episodes")["actions"]
        assert (np.stack(actions) == value).all()


def test_batches_are_full_and_answered_in_the_calling_thread(monkeypatch):
    batches, answer = [], Inference.answer

    def watched(self, calls):
        batches.append((len(calls), threading.get_ident()))
        return answer(self, calls)

    monkeypatch.setattr(Inference, "answer", watched)
    size = short_episodes(1, 10)[0].batch_size
    spec, episodes = short_episodes(2 * size, 10)
    pool, outcomes = InProcessPool(None), []
    try:
        pool.submit(spec, [episodes[:1], episodes[1:]], {})
        while len(outcomes) < len(episodes):
            outcomes += pool.results(1)
    finally:
        pool.join()
    assert set(batches) == {(size, threading.get_ident())}


def test_values_arrive_as_ray_delivers_them():
    array, function = np.zeros((2, 3, 4)), lambda: None
    copy, transposed, same = as_sent((array, array.transpose(1, 0, 2)[::2], function))
    view = as_sent(array, share_memory=True)
    array += 1
    assert not copy.any() and view.all() and same is function
    assert transposed.flags.c_contiguous and not (copy.flags.writeable or view.flags.writeable)


def test_a_process_that_triton_would_crash_is_refused(tmp_path):
    pytest.importorskip("triton")
    done = python(f"""
import unpatch
from unpatch.sim import gl
gl.renderer_name()
unpatch.run({PLAIN}, "{tmp_path}", in_process=True)
""")
    assert done.returncode == 1 and "`import triton` before" in done.stderr


@pytest.mark.parametrize("command", ["run", "fit"])
def test_an_address_is_refused(command, tmp_path):
    (config := tmp_path / "config.yaml").write_text("tasks: 5")
    options = ["--out", tmp_path / "out", "--in-process", "--address", "not an address/x"]
    done = subprocess.run([UNPATCH, command, config, *options], capture_output=True, text=True)
    assert done.returncode == 1 and "--in-process or --address" in done.stderr
    assert not (tmp_path / "out").exists()

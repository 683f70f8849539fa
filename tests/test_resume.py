"""The real command, killed in the middle of its stages, against an unbroken run."""

import ipaddress
import os
import signal
import subprocess

import clusters
import numpy as np
import pandas as pd
import psutil
import pytest
from clusters import UNPATCH, finish, wait_for

from unpatch.sim.libero import make_env
from unpatch.sim.tasks import SETTLING_ACTION, Task
from unpatch.store.folder import RunFolder

CORES = sorted(os.sched_getaffinity(0))
CONFIG = """
tasks: [5]
episodes_per_task: 2
attacks: {kind: uada, updates: 80, batch: 8, rollouts_per_task: 2}
exposures: [benign, 10]
threshold: tune
sae: {rollouts_per_task: 2, steps: 50, layers: [1, 2]}
feature: {intervals: 20}
probe: {pairs_per_task: 3, intervals: 20}
tuning: {trials: 2, round_size: 1, episodes_per_task: 1, max_benign_loss: 1}
"""


def start(folder, *overrides):
    (folder / "config.yaml").write_text(CONFIG)
    return clusters.start("run", "config.yaml", "--out", "out", *overrides, cwd=folder)


def status(folder):
    return subprocess.check_output([UNPATCH, "status", folder / "out"], text=True)


def rows(folder):
    return clusters.rows(folder / "out" / "episodes")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Also notes, while it runs, what its processes listen on and which cores they keep to."""
    folder = tmp_path_factory.mktemp("unbroken")
    process = start(folder, f"workers={len(CORES)}")
    wait_for(process, lambda: any(folder.glob("out/cache/artefacts/round-*")))
    family = [process, *process.children(recursive=True)]
    sockets = [socket for member in family for socket in member.net_connections()]
    cores = [m.cpu_affinity() for m in family if "SimulatorHost" in " ".join(m.cmdline())]
    running = status(folder)
    seen = {"sockets": sockets, "cores": cores, "status": running, "output": finish(process)}
    return folder, seen


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_with_the_same_rows(unbroken, tmp_path):
    out = tmp_path / "out"

    def evaluating():
        state = RunFolder(out).progress.get("state", "")
        return state.startswith("evaluate") and not state.startswith("evaluate: 0/")

    stops = [
        (signal.SIGKILL, lambda: any(out.glob("cache/artefacts/patch-progress-*"))),
        (signal.SIGKILL, lambda: len(list(out.glob("cache/artefacts/round-*"))) == 2),
        (signal.SIGINT, evaluating),
    ]
    for how, moment in stops:
        process = start(tmp_path, "workers=1")
        wait_for(process, moment)
        family = process.children(recursive=True)
        if how == signal.SIGINT:
            os.killpg(process.pid, how)  # as a terminal does
            output, _ = process.communicate()
            assert (process.returncode, "Traceback" in output) == (130, False), output
        else:
            process.kill()
            process.wait()
        _, alive = psutil.wait_procs(family, timeout=30)
        assert not [member for member in alive if member.status() != psutil.STATUS_ZOMBIE]
        assert status(tmp_path).startswith("Stopped")
    finish(start(tmp_path, "workers=1"))

    assert rows(tmp_path) == rows(unbroken[0])
    for name in ("summary.csv", "detection.csv"):
        assert (out / "report" / name).read_text() == (
            unbroken[0] / "out" / "report" / name
        ).read_text()


def test_ray_keeps_to_loopback(unbroken):
    sockets = unbroken[1]["sockets"]
    assert any(socket.status == psutil.CONN_LISTEN for socket in sockets)
    addresses = {ipaddress.ip_address(end.ip) for s in sockets for end in (s.laddr, s.raddr) if end}
    assert all(
        (getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses
    )


def test_each_simulator_has_a_core_of_its_own(unbroken):
    cores = unbroken[1]["cores"]
    assert len(cores) >= min(2, len(CORES))
    assert sorted(cores) == [[core] for core in CORES[: len(cores)]]


def test_status_and_output_tell_how_it_stands(unbroken):
    folder, seen = unbroken
    assert seen["status"].startswith("Running.")
    assert status(folder).startswith("Finished.")
    for heading in ("95% interval", "recall", "FPR", "precision", "uada: no setting helped"):
        assert heading in seen["output"]


def test_equal_cells_share_their_episodes_and_all_arms_their_starts(unbroken):
    table = pd.DataFrame(rows(unbroken[0])).query("split == 'eval'")
    assert len(table) == 2 * 4 * 2
    cells = table.set_index(["exposure", "defense"]).sort_index()
    assert (
        cells.loc[("benign", "oracle"), "key"].tolist()
        == cells.loc[("benign", "none"), "key"].tolist()
    )
    assert table["key"].nunique() == 2 * 7
    assert (table.groupby("init_state")["layout_seed"].nunique() == 1).all()
    for _, arms in table.query("exposure == '10'").groupby("init_state"):
        assert all(len(set(call)) == 1 for call in zip(*arms["patched"], strict=False))
    assert (table["steps"] == table["actions"].map(len)).all()
    assert (table["exposed_calls"] == table["patched"].map(sum)).all()


def test_stock_libero_replays_a_stored_episode(unbroken):
    row = next(r for r in rows(unbroken[0]) if r["split"] == "eval" and r["success"])
    task = Task(row["suite"], row["task"])
    env = make_env(task)
    env.seed(row["layout_seed"])
    env.reset()
    env.set_init_state(task.starts[row["init_state"]])
    done = [env.step(np.array(action))[2] for action in [SETTLING_ACTION] * 10 + row["actions"]]
    assert done.index(True) == 10 + row["steps"] - 1

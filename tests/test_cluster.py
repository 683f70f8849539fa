"""Real multi-node Ray on loopback, with logical GPUs."""

import ipaddress
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest
import safetensors.numpy
from clusters import LOGICAL_GPUS, Cluster, actors, finish, start, wait_for
from test_installation import fork_in

pytestmark = pytest.mark.slow
PLAIN = {"tasks": [5], "episodes_per_task": 30, "exposures": "benign", "defenses": "none"}
CORES = sorted(os.sched_getaffinity(0))


def run(cluster, folder, config):
    (folder / "config.yaml").write_text(json.dumps(config, default=str))
    return cluster.command("run", folder / "config.yaml", "--out", folder / "out")


def on_core(number):
    return ("taskset", "--cpu-list", str(CORES[number % len(CORES)]))


def test_a_run_takes_on_a_node_that_joins_and_outlives_one_that_leaves(tmp_path):
    with Cluster() as cluster:
        first = cluster.add(before=on_core(0))
        driver = run(cluster, tmp_path, PLAIN)
        wait_for(driver, lambda: any(tmp_path.glob("out/cache/episodes/[!.]*")))
        actors("SimulatorHost", first)[0].suspend()  # so that work is left, however slow the join
        second = cluster.add(before=on_core(1))
        (joined,) = wait_for(driver, lambda: actors("SimulatorHost.advance", second))
        assert joined.cpu_affinity() == [CORES[1 % len(CORES)]]
        assert actors("PolicyHost", second) and not actors("Host", cluster.head)
        family = [
            m for p in (driver, cluster.head, second) for m in (p, *p.children(recursive=True))
        ]
        ends = {
            end.ip for m in family for s in m.net_connections() for end in (s.laddr, s.raddr) if end
        }
        cluster.kill(first)
        output = finish(driver)
    assert "joined." in output
    assert all(ipaddress.ip_address(end.removeprefix("::ffff:")).is_loopback for end in ends)
    rows = pd.read_parquet(tmp_path / "out/episodes")
    assert sorted(rows["init_state"]) == list(range(30)) and rows["success"].mean() > 0.9


def test_policies_share_gpus_on_a_node_that_cannot_see_the_drivers_files(tiny, tmp_path):
    hidden = tmp_path / "drivers"
    shutil.copytree(tiny["pi05"], hidden / "checkpoint")
    hide = (
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
    )
    policy = {"kind": "pi05", "checkpoint": hidden / "checkpoint", "per_gpu": 2, "render": "draft"}
    config = PLAIN | {"policy": policy | {"replan_every": 10}, "episodes_per_task": 10}
    with Cluster(XDG_CACHE_HOME=str(tmp_path / "nodes-cache"), **LOGICAL_GPUS) as cluster:
        with_gpu, without = cluster.add(0, gpus=1, before=(*hide, hidden)), cluster.add(2)
        driver = run(cluster, hidden, config | {"suite": "libero_spatial"})
        wait_for(driver, lambda: len(actors("PolicyHost", with_gpu)) == 2)
        assert not actors("PolicyHost", without) and not actors("SimulatorHost", with_gpu)
        wait_for(driver, lambda: len(actors("SimulatorHost.advance", without)) == 2)
        cores = sorted(actor.cpu_affinity() for actor in actors("SimulatorHost", without))
        finish(driver)
    assert cores == ([[core] for core in CORES] if len(CORES) == 2 else [CORES] * 2)
    (copy,) = (tmp_path / "nodes-cache").rglob("model.safetensors")
    assert copy.read_bytes() == (hidden / "checkpoint/model.safetensors").read_bytes()
    assert len(pd.read_parquet(hidden / "out/episodes")) == 10


def test_a_team_of_gpus_trains_what_one_does(tmp_path):
    """Through the pool, whose two policy actors are each given a logical GPU."""
    with Cluster(**LOGICAL_GPUS) as cluster:
        cluster.add(0, gpus=2)
        command = [sys.executable, "-m", "distributed_check", cluster.address, tmp_path]
        subprocess.run(command, env=cluster.environment, check=True)
    alone, distributed = (
        safetensors.numpy.load_file(tmp_path / f"{n}.safetensors") for n in (1, 2)
    )
    assert (alone.pop("members"), distributed.pop("members")) == (1, 2)
    assert sorted(distributed.pop("gpus").tolist()) == [0, 1] and len(alone.pop("gpus")) == 1
    for name, array in alone.items():
        assert np.isclose(array, distributed[name], rtol=1e-3, atol=1e-5).mean() > 0.99, name


def test_doctor_checks_every_node_and_only_the_token_opens_the_cluster(tmp_path):
    with Cluster() as cluster:
        cluster.add(gpus=1, before=("prlimit", "--nofile=1024:"))
        soft, hard = cluster.nodes[0].rlimit(psutil.RLIMIT_NOFILE)
        assert soft == min(hard, 65536)
        refused = finish(cluster.command("doctor", RAY_AUTH_TOKEN="another"), 1)
        lacking = finish(cluster.command("doctor", RAY_AUTH_TOKEN="", HOME=str(tmp_path)), 1)
        report = finish(cluster.command("doctor", "--out", tmp_path / "out"), 1)
    assert "the same token" in refused and "needs a token" in lacking
    assert "Traceback" not in refused
    assert report.count("installation: the same") == 2 and "storage: " in report
    (failure,) = (line for line in report.splitlines() if line.startswith("FAIL"))
    assert "compute" in failure and "cannot use this machine's GPU" in failure


def test_a_node_with_a_fork_of_libero_is_named_and_left_out(tmp_path):
    (forks := tmp_path / "forks").mkdir()
    with Cluster() as cluster:
        cluster.add(before=("env", f"PYTHONPATH={forks}"))
        fork = fork_in(forks)
        report = finish(cluster.command("doctor"), 1)
        refusal = finish(run(cluster, tmp_path, PLAIN), 1)
    failures = [line for line in report.splitlines() if line.startswith("FAIL")]
    assert len(failures) == 2 and all(f"`import libero` finds {fork}" in f for f in failures)
    assert "cannot start on" in refusal and str(fork) in refusal and "Traceback" not in refusal
    assert not any(tmp_path.glob("out/cache/episodes/[!.]*"))


def test_a_cluster_that_is_not_there_is_refused_at_once(tmp_path):
    with Cluster() as cluster:
        pass
    assert "No cluster answers" in finish(run(cluster, tmp_path, PLAIN), 1)
    assert "not HOST:PORT" in finish(start("doctor", "--address", "ray://127.0.0.1"), 1)
    assert not (tmp_path / "out").exists()

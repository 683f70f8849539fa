"""The limits that a container or a scheduler sets, and what is started within them."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from unpatch import UnpatchError, machine
from unpatch.actors import demand, placement
from unpatch.actors.cluster import ray_at
from unpatch.actors.placement import Node, Room, policy_slots, room_on
from unpatch.policies.catalog import describe

GIB = 2**30


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """On a machine with 128 cores and 512 GiB."""
    monkeypatch.setattr(os, "process_cpu_count", lambda: 128)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=512 * GIB))
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    for name in ("CPUS_ON_NODE", "MEM_PER_NODE", "MEM_PER_CPU"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)

    def limit(settings):
        for name, text in settings.items():
            if name.startswith("SLURM"):
                monkeypatch.setenv(name, str(text))
            else:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(f"{text}\n")

    return limit


VERSION_1 = {"own": "4:memory:/job\n3:cpu,cpuacct:/job", "cpu,cpuacct/job/cpu.cfs_period_us": 100}


@pytest.mark.parametrize(
    ("settings", "cores", "gibibytes"),
    [
        ({}, 128, 512),
        ({"own": "0::/", "cpu.max": "max 100000", "memory.max": "max"}, 128, 512),
        ({"own": "0::/", "cpu.max": "800000 100000", "memory.max": 16 * GIB}, 8, 16),
        ({"own": "0::/", "cpu.max": "50000 100000"}, 1, 512),
        (
            {"own": "0::/job/step", "job/memory.max": 32 * GIB, "job/step/memory.max": "max"},
            128,
            32,
        ),
        (VERSION_1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": -1}, 128, 512),
        (VERSION_1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": 400}, 4, 512),
        (VERSION_1 | {"memory/job/memory.limit_in_bytes": 8 * GIB}, 128, 8),
        ({"SLURM_CPUS_ON_NODE": 16, "SLURM_MEM_PER_CPU": 4096}, 16, 64),
        ({"SLURM_MEM_PER_NODE": 2048}, 128, 2),
        ({"SLURM_MEM_PER_NODE": 0}, 128, 512),
    ],
)
def test_the_processs_own_limits_count(limit, settings, cores, gibibytes):
    limit(settings)
    assert (machine.cores(), machine.memory()) == (cores, gibibytes * GIB)


def test_macos_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UnpatchError, match="Linux only, and this is macOS"):
        ray_at(None, 1)


@pytest.mark.parametrize("gigabytes", [16, 30, 64, 128, 2000])
@pytest.mark.parametrize("parameters", [1e6, 4.5e8, 2.5e9])
def test_simulators_and_cpu_policies_fit_in_memory(gigabytes, parameters):
    spec = replace(describe("mini", None), parameters=int(parameters))
    node = Node("", "", 128, 0, gigabytes * 1e9)
    policies = sum(not slot.spare for slot in policy_slots([node], spec, False))
    simulators, scenes = room_on(node, spec, False)
    weights = policies * parameters * placement.BYTES_PER_PARAMETER
    assert weights + simulators * scenes * placement.BYTES_PER_SCENE <= node.memory
    assert policies and (simulators == 128) == (gigabytes == 2000)


def test_fewer_stock_simulators_fit_than_fast_ones():
    node, spec = Node("", "", 128, 0, 26e9), describe("mini", None)
    assert (room_on(node, spec, False), room_on(node, spec, False, True)) == ((20, 1), (13, 1))


def test_a_node_without_cores_has_no_simulator():
    room = room_on(Node("", "", 0, 1, 64e9), describe("mini", None), True)
    assert room == Room(0, placement.SCENES_KEPT)


def test_an_autoscaler_is_asked_for_what_it_may_meet_and_then_for_nothing(monkeypatch):
    asked, clock = [], SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(demand, "time", clock)
    monkeypatch.setattr(demand, "request_resources", lambda n, gpus: asked.append((n, len(gpus))))
    wish = demand.Demand()
    wish.update((16, 1), (8, 1))
    assert asked == []
    wish.update((16, 1), (900, 5))
    wish.update((32, 2), (900, 5))
    clock.monotonic = lambda: demand.GROWTH_SECONDS
    wish.update((32, 2), (900, 5))
    wish.close()
    assert asked == [(32, 2), (64, 4), (48, 3), (0, 0)]

"""What small runs and quick commands import and start, and a pair's faults."""

import signal
import subprocess
import sys
import time

import psutil
import pytest
from test_in_process import rows

import unpatch
from unpatch.actors import pair

TINY = "{tasks: 5, episodes_per_task: 1, exposures: benign, defenses: [none, blur]}"
LISTING_IMPORTS = """
import atexit, sys
atexit.register(lambda: print(*sys.modules))
from unpatch.cli import main
main()
"""


def start(folder, arguments):
    (folder / "tiny.yaml").write_text(TINY)
    command = [sys.executable, "-c", LISTING_IMPORTS, *arguments.split()]
    return psutil.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process, status=0):
    """Returns the modules that the command imported, and its messages."""
    output, messages = process.communicate(timeout=600)
    assert process.wait() == status, messages
    return set(output.splitlines()[-1].split()), messages


def hosts_of(driver):
    """Waits for the two processes of a pair, and returns them by role."""
    while driver.poll() is None:
        commands = [(child.cmdline(), child) for child in driver.children()]
        hosts = {words[-2]: child for words, child in commands if "-m" in words}
        if len(hosts) == 2:
            return hosts
        time.sleep(0.02)
    raise AssertionError(driver.communicate())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, finish(start(folder, "run tiny.yaml --out out"))[0]


def test_a_tiny_run_starts_no_ray_and_its_driver_loads_no_model_or_simulator(unbroken):
    folder, imported = unbroken
    assert not imported & {"ray", "torch", "mujoco", "numba"}
    assert len(rows(folder / "out")) == 2
    assert (folder / "out/report/index.html").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "spared"),
    [
        ("--help", 0, "numpy pydantic pandas"),
        ("run tiny.yaml --out new exposure=3", 1, "scipy pandas pyarrow"),
        ("run tiny.yaml --out new tasks=12", 1, "scipy pandas"),
        ("plan tiny.yaml", 0, ""),
        ("status out", 0, "pydantic"),
    ],
)
def test_quick_commands_import_little(unbroken, arguments, status, spared):
    imported, _ = finish(start(unbroken[0], arguments), status)
    assert not imported & {"ray", "torch", "mujoco", "numba", "matplotlib", *spared.split()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "fault", "hung_after", "message"),
    [
        ("policy", signal.SIGKILL, 600, "A worker failed"),
        pytest.param("simulator", signal.SIGSTOP, 30, "silent for 30 s", marks=pytest.mark.slow),
    ],
)
def test_after_a_fault_ray_gives_the_same_rows(
    unbroken, tmp_path, role, fault, hung_after, message
):
    driver = start(tmp_path, f"run tiny.yaml --out out hung_after={hung_after}")
    hosts = hosts_of(driver)
    hosts[role].send_signal(fault)
    imported, messages = finish(driver)
    assert message in messages and "ray" in imported
    assert not any(host.is_running() for host in hosts.values())
    assert rows(tmp_path / "out") == rows(unbroken[0] / "out")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_pair_ends_with_its_driver(tmp_path, ending):
    driver = start(tmp_path, "run tiny.yaml --out out")
    hosts = hosts_of(driver).values()
    driver.send_signal(ending)
    assert "on Ray" not in driver.communicate(timeout=60)[1]
    _, alive = psutil.wait_procs(hosts, timeout=5)
    assert all(host.status() == psutil.STATUS_ZOMBIE for host in alive)


@pytest.mark.parametrize(
    "change",
    [{"episodes_per_task": 3}, {"renderer": "gpu"}, {"policy": "odd_policies:Unreliable"}],
)
def test_other_work_goes_to_ray(tmp_path, monkeypatch, change):
    def refuse(*_):
        raise unpatch.UnpatchError("Ray was asked for")

    monkeypatch.setattr("unpatch.flows.runner.ray_at", refuse)
    monkeypatch.delattr(pair.Pair, "submit")
    config = {"tasks": 5, "episodes_per_task": 1, "exposures": "benign", "defenses": "none"}
    with pytest.raises(unpatch.UnpatchError, match="Ray was asked for"):
        unpatch.run(config | change, tmp_path / "out")

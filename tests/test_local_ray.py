"""The private Ray of a run on one machine."""

import json
import socket
import stat
import tempfile
from pathlib import Path

import pytest
from pools import actions_of, pool_at, process, short_episodes
from test_gl import OTHER_TOOLS

from unpatch import UnpatchError
from unpatch.actors import nodes
from unpatch.actors.cluster import ray_at


class Holder:
    """Stands for another job."""


@pytest.mark.slow
def test_a_shell_that_is_set_up_for_other_tools_changes_nothing(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        address = f"127.0.0.1:{elsewhere.getsockname()[1]}"
        proxies = ("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "ALL_PROXY")
        shell = OTHER_TOOLS | dict.fromkeys(proxies, f"http://{address}")
        shell |= {"RAY_ADDRESS": address, "RAY_REDIS_ADDRESS": address, "no_proxy": ""}
        shell |= {"RAY_AUTH_MODE": "disabled", "RAY_grpc_enable_http_proxy": "1"}
        for name, value in shell.items():
            monkeypatch.setenv(name, value)
        spec, episodes = short_episodes(1, 5)
        with pool_at() as pool:
            pool.submit(spec, [episodes], {})
            assert list(actions_of(pool, 1)) == [episodes[0].key]
            from ray._private.worker import global_worker

            folder = Path(global_worker.node.get_temp_dir_path()).parent
            assert folder.name.startswith("unpatch-")
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert not folder.exists()
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()


@pytest.mark.slow
def test_a_run_says_what_it_waits_for_and_gives_up(monkeypatch):
    (spec, episodes), told = short_episodes(50, 5), []
    with pool_at(hung_after=10, tell=told.append) as pool:
        pool.compute(spec, process)
        import ray
        from ray.experimental.internal_kv import _internal_kv_get

        holder = ray.remote(num_cpus=1)(Holder).remote()
        ray.get(holder.__ray_ready__.remote())
        monkeypatch.setattr(nodes, "SILENT_SECONDS", 1)
        monkeypatch.setattr(nodes, "LEAST_WAIT_SECONDS", 0)
        pool.submit(spec, [episodes], {})
        pool.results(3)
        assert json.loads(_internal_kv_get("autoscaler_resource_request")) == [{"CPU": 1}] * 2
        with pytest.raises(UnpatchError, match="Gave up after waiting 10 s for a core on"):
            actions_of(pool, 1)
    (text,) = told
    assert text.startswith("Waiting for a core on")


def test_a_full_disk_is_named(monkeypatch):
    def full(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tempfile, "mkdtemp", full)
    with pytest.raises(UnpatchError, match=r"Ray cannot start.*No space left"), ray_at(None, 1):
        pass

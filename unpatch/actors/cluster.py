"""Starts or joins Ray, always with a token, and never with a dashboard or usage statistics."""

import contextlib
import logging
import os
import re
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from unpatch import machine
from unpatch.actors import addresses, gpus
from unpatch.actors.janitor import marked, private_folder
from unpatch.errors import UnpatchError
from unpatch.sim import gl
from unpatch.sim.packages import check_installed

# Ray reads some of these when it is imported, and keeps its token for the life of the process.
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it takes SIGTERM for a crash
}
_PRIVATE_TOKEN = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # it applies on Linux too
WORKER_ENVIRONMENT = {
    # Each worker has one core, where more threads would only get in each other's way.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "LP_NUM_THREADS": "0",
    # Keeps glibc from handing tensors' memory back to the system after every operation.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    # Trainers such as verl switch this on, and then every policy would take the first GPU.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0",
    # NVIDIA's containers switch this on, which would round float32 unseen by the numeric profile.
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",
    **gl.ENVIRONMENT,  # also for a policy of the user's that imports MuJoCo
}
# A shell may set these for other clusters. Ray's tuning variables, in lower case, still apply.
_FOR_OTHER_CLUSTERS = re.compile(r"RAY_[A-Z_0-9]+|RAY_grpc_enable_http_proxy")
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
OBJECT_STORE_BYTES = 2**31
HEAD_WAIT_SECONDS = 120
OPEN_FILES = 65536  # `ray.init` asks for as many, since a head has several sockets for each worker


def ray_at(address: str | None, cores: int) -> contextlib.AbstractContextManager[None]:
    """Returns a context that joins the cluster at `address`, or else starts a private Ray."""
    machine.require_linux()
    return _private(cores) if address is None else _joined(check_address(address))


def check_address(address: str) -> str:
    """Checks that a head answers and that there is a token. Returns the address as HOST:PORT."""
    address = addresses.head_at(_found_by_ray() if address.strip() == "auto" else address)
    _require_token()
    addresses.await_head(address)
    return address


def run_node(
    head: str | None,
    host: str | None,
    port: int,
    cores: int | None,
    gpu_count: int | None,
    up: Callable[[str], None],
) -> None:
    """Runs a node that joins `head`, or else is the head, until it is stopped.

    It calls `up` with the cluster's address once the node has started.
    """
    machine.require_linux()
    head = None if head is None else addresses.head_at(head, "--join")
    _require_token()
    check_installed()  # no run would use a node with the wrong packages
    towards_head = addresses.await_head(head, HEAD_WAIT_SECONDS) if head else addresses.LOOPBACK
    node_address = addresses.own_address(host) if host else towards_head
    addresses.check_free(node_address, 0 if head else port)
    _raise_open_files()
    environment = _ALWAYS | (_LOOPBACK if addresses.is_loopback(f"{node_address}:{port}") else {})
    with mock.patch.dict(os.environ, environment), _folder() as folder, _starting(folder):
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        head_options = {"gcs_address": head} if head else {"gcs_server_port": port or None}
        on_sigterm = signal.getsignal(signal.SIGTERM)
        with _explaining_failure(folder), _explaining_refusal(head):
            parameters = RayParams(
                **head_options,
                **_resources(machine.cores() if cores is None else cores, gpu_count),
                node_ip_address=node_address,
                include_dashboard=False,
                dashboard_agent_listen_port=0,
                temp_dir=folder,
            )
            node = Node(parameters, head=not head)
        try:
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handler waits 30 s for a dead head
            up(node.address)
            while not (dead := node.dead_processes()):
                time.sleep(1)
            raise UnpatchError(f"This node's {dead[0][0]} has ended. Is the head still there?")
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=True)


@contextlib.contextmanager
def _private(cores: int) -> Iterator[None]:
    """Starts a Ray for this run alone, which listens and connects on loopback only."""
    with mock.patch.dict(os.environ):
        for name in filter(_FOR_OTHER_CLUSTERS.fullmatch, list(os.environ)):
            del os.environ[name]
        os.environ.update(_ALWAYS | _PRIVATE_TOKEN | _LOOPBACK)
        with _folder() as folder, _connection(on_loopback=True):
            import ray

            with _starting(folder), _explaining_failure(folder):
                resources = _resources(cores, None)
                ray.init(
                    address="local",
                    _memory=resources.pop("memory"),
                    **resources,
                    include_dashboard=False,
                    _temp_dir=folder,
                    **_QUIET,  # type: ignore[arg-type]
                )
            yield


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    with mock.patch.dict(os.environ, _ALWAYS), _connection(addresses.is_loopback(address)):
        import ray

        # Nodes that unpatch started have this environment already, but other nodes need it.
        with _explaining_refusal(address):
            ray.init(address, runtime_env={"env_vars": WORKER_ENVIRONMENT}, **_QUIET)  # type: ignore[arg-type]
        yield


def _found_by_ray() -> str:
    """Returns the address of the head of the cluster that this machine is in."""
    with mock.patch.dict(os.environ, _ALWAYS):
        from ray._private.services import get_ray_address_from_environment

        if "://" in os.environ.get("RAY_ADDRESS", ""):  # meant for `ray job` or Ray Client
            del os.environ["RAY_ADDRESS"]
        with _explaining_refusal("auto"):
            return get_ray_address_from_environment("auto", None)


def _resources(cores: int, gpu_count: int | None) -> dict[str, Any]:
    """Returns the cores, GPUs and memory that a node offers.

    Left to itself, Ray ignores SLURM's limits, overlooks a GPU whose driver is broken, and may
    count a hidden one.
    """
    if gpu_count is None:
        gpus.installed()
        gpu_count = 0 if gpus.are_hidden() else None
    memory = machine.memory()
    store = min(OBJECT_STORE_BYTES, memory // 4)
    return {
        "num_cpus": cores,
        "num_gpus": gpu_count,
        "memory": memory - store,
        "object_store_memory": store,
    }


def _raise_open_files() -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


@contextlib.contextmanager
def _folder() -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(private_folder())
        except OSError as error:
            raise _cannot_start(str(error)) from error
        yield folder


@contextlib.contextmanager
def _connection(on_loopback: bool) -> Iterator[None]:
    """Prepares Ray for a new connection, and shuts it down when the block ends."""
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    if ray.is_initialized():
        raise UnpatchError("unpatch connects to Ray itself. Call ray.shutdown() before running it.")
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        # Ray reads these from its variables only once, and the caller may have imported it. With
        # the second on, it would look for a head on loopback at this machine's outward address.
        with mock.patch.multiple(
            ray_constants, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False, ENABLE_RAY_CLUSTER=not on_loopback
        ):
            yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _starting(folder: str) -> Iterator[None]:
    """Gives the Ray processes that start in the block their environment."""
    from ray._private.node import Node

    with (
        mock.patch.dict(os.environ, WORKER_ENVIRONMENT | marked(folder)),
        # Even with the dashboard and usage statistics off, this server asks cloud metadata
        # services where it runs. Nothing here needs it, nor the autoscaler.
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_monitor"),
    ):
        yield


@contextlib.contextmanager
def _explaining_failure(folder: str) -> Iterator[None]:
    try:
        yield
    except UnpatchError:
        raise
    except Exception as error:  # Ray raises all kinds, and plain ones too
        logs = Path(folder).glob("session_latest/logs/*.err")
        first_lines = [
            line for log in logs for line in log.read_text(errors="replace").splitlines()[:1]
        ]
        raise _cannot_start(" ".join([str(error).strip(), *first_lines])) from error


def _cannot_start(why: str) -> UnpatchError:
    return UnpatchError(
        f"Ray cannot start on this machine: {why}\nIt needs a few gigabytes of memory, room in "
        "/tmp, a loopback interface, and limits on processes and open files (`ulimit -u -n`) in "
        "the thousands."
    )


@contextlib.contextmanager
def _explaining_refusal(address: str | None) -> Iterator[None]:
    from ray.exceptions import AuthenticationError

    try:
        yield
    except (AuthenticationError, ConnectionError, RuntimeError) as error:
        if not address:
            raise
        raise UnpatchError(
            f"Cannot join Ray at {address}: {str(error).strip()}\nEvery node and the driver need "
            "the same token, Python and Ray, and the driver must run on one of the nodes."
        ) from error


def _require_token() -> None:
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if not os.environ.get("RAY_AUTH_TOKEN") and not (file.is_file() and file.stat().st_size):
        raise UnpatchError(
            "A cluster needs a token. Make one with `openssl rand -hex 32`, and give it to every "
            "node and the driver in RAY_AUTH_TOKEN, or in a file named by RAY_AUTH_TOKEN_PATH."
        )

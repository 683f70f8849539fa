"""Starts or joins Ray. Always with a token, and never with a dashboard or usage statistics."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from unpatch.actors.janitor import marked, private_folder
from unpatch.errors import UnpatchError

# Ray reads some of these when it is imported, and keeps its token for the life of the process.
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it takes SIGTERM for a crash
}
_PRIVATE_TOKEN = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, on Linux too
WORKER_ENVIRONMENT = {
    # One core each: threads of their own would only get in each other's way.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "LP_NUM_THREADS": "0",
    # Keeps glibc from handing tensors' memory back to the system after every operation.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
OBJECT_STORE_BYTES = 2**31
HEAD_WAIT_SECONDS = 120


def ray_at(address: str | None, cores: int) -> contextlib.AbstractContextManager[None]:
    return _joined(address) if address else _private(cores)


def check_address(address: str, wait: float = 0.0) -> None:
    """Refuses at once what Ray would retry for minutes."""
    if address == "auto":  # Ray's own word for the cluster that this machine is in
        return _require_token()
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UnpatchError(f"--address: '{address}' is not HOST:PORT, as the head printed it.")
    _require_token()
    deadline = time.monotonic() + wait
    while True:
        try:
            return socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise UnpatchError(f"No cluster answers at {address} ({error}).") from error
            time.sleep(1)


def run_node(
    head: str | None, host: str, port: int, cores: int, gpus: int | None, up: Callable[[str], None]
) -> None:
    """Is a node, or the head if given no `head`, until it is stopped."""
    if head:
        check_address(head, HEAD_WAIT_SECONDS)
    _require_token()
    environment = _environment_for(host)
    with mock.patch.dict(os.environ, environment), private_folder() as folder, _starting(folder):
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        place = {"gcs_address": head} if head else {"gcs_server_port": port or None}
        parameters = RayParams(
            **place,
            node_ip_address=socket.gethostbyname(host),
            num_cpus=cores,
            num_gpus=gpus,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            dashboard_agent_listen_port=0,
            temp_dir=folder,
        )
        on_sigterm = signal.getsignal(signal.SIGTERM)
        with _explaining_refusal(head):
            node = Node(parameters, head=not head)
        try:
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's waits 30 s for a head that is gone
            up(node.address)
            while not (dead := node.dead_processes()):
                time.sleep(1)
            raise UnpatchError(f"This node's {dead[0][0]} has ended. Is the head still there?")
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=True)


@contextlib.contextmanager
def _private(cores: int) -> Iterator[None]:
    """A Ray for this run alone, which listens and connects on loopback only."""
    environment = _ALWAYS | _PRIVATE_TOKEN | _LOOPBACK
    with mock.patch.dict(os.environ, environment), private_folder() as folder, _connection():
        import ray
        from ray._private import ray_constants

        with _starting(folder), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
            ray.init(
                address="local",
                num_cpus=cores,
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                _temp_dir=folder,
                **_QUIET,  # type: ignore[arg-type]
            )
        yield


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    with mock.patch.dict(os.environ, _environment_for(address.rpartition(":")[0])), _connection():
        import ray

        # A node of unpatch's has these already, and the others are told.
        with _explaining_refusal(address):
            ray.init(address, runtime_env={"env_vars": WORKER_ENVIRONMENT}, **_QUIET)  # type: ignore[arg-type]
        yield


@contextlib.contextmanager
def _connection() -> Iterator[None]:
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    if ray.is_initialized():
        raise UnpatchError("unpatch connects to Ray itself. Call ray.shutdown() before running it.")
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        # The caller may have imported Ray before the variables were set.
        with mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False):
            yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _starting(folder: str) -> Iterator[None]:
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
def _explaining_refusal(address: str | None) -> Iterator[None]:
    from ray.exceptions import AuthenticationError

    try:
        yield
    except (AuthenticationError, ConnectionError, RuntimeError) as error:
        raise UnpatchError(
            f"Ray at {address or 'this node'} refused: {str(error).strip()}\nEvery node and the "
            "driver need the same token, and the driver must run on one of the nodes."
        ) from error


def _environment_for(host: str) -> dict[str, str]:
    on_loopback = host and socket.gethostbyname(host).startswith("127.")
    return _ALWAYS | (_LOOPBACK if on_loopback else {})


def _require_token() -> None:
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if not os.environ.get("RAY_AUTH_TOKEN") and not (file.is_file() and file.stat().st_size):
        raise UnpatchError(
            "A cluster needs a token. Make one with `openssl rand -hex 32`, and give it to every "
            "node and the driver in RAY_AUTH_TOKEN, or in a file named by RAY_AUTH_TOKEN_PATH."
        )

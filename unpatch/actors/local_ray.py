"""Starts a private Ray on this machine, which listens and connects on loopback only."""

import contextlib
import logging
import os
import secrets
from collections.abc import Iterator
from unittest import mock

from unpatch.actors.janitor import marked, private_folder
from unpatch.errors import UnpatchError

# Ray reads some of these when it is imported, and keeps its token for the life of the process.
_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: bind to loopback, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
_WORKER_ENVIRONMENT = {
    # One core each: threads of their own would only get in each other's way.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "LP_NUM_THREADS": "0",
    # Keeps glibc from handing tensors' memory back to the system after every operation.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}
OBJECT_STORE_BYTES = 2**31


@contextlib.contextmanager
def local_ray(cores: int) -> Iterator[None]:
    with mock.patch.dict(os.environ, _ENVIRONMENT), private_folder() as private:
        import ray
        from ray._private import node, ray_constants

        if ray.is_initialized():
            raise UnpatchError("unpatch starts its own Ray. Call ray.shutdown() before running it.")
        try:
            with (
                mock.patch.dict(os.environ, _WORKER_ENVIRONMENT | marked(private)),
                # Even with the dashboard and usage statistics off, this server asks cloud
                # metadata services where it runs. Nothing here needs it, nor the autoscaler.
                mock.patch.object(node.Node, "start_api_server"),
                mock.patch.object(node.Node, "start_monitor"),
                # The caller may have imported Ray before the variables above were set.
                mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
                mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            ):
                ray.init(
                    address="local",
                    num_cpus=cores,
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    _temp_dir=private,
                )
            yield
        finally:
            ray.shutdown()

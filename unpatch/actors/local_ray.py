"""Starts a private Ray on this machine, which listens and connects on loopback only."""

import contextlib
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from unpatch.errors import UnpatchError

# Ray reads some of these when it is imported, and keeps its token for the life of the process.
_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: bind to loopback, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
# One core each: threads of their own would only get in each other's way.
_WORKER_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
) | {"LP_NUM_THREADS": "0"}
OBJECT_STORE_BYTES = 2**31


@contextlib.contextmanager
def local_ray(cores: int) -> Iterator[None]:
    home = str(Path.home())
    with (
        mock.patch.dict(os.environ, _ENVIRONMENT),
        # Not under TMPDIR: sockets go here, and their paths may have only 107 bytes.
        tempfile.TemporaryDirectory(
            prefix="unpatch-", dir="/tmp", ignore_cleanup_errors=True
        ) as private,
    ):
        import ray
        from ray._private import ray_constants

        if ray.is_initialized():
            raise UnpatchError("unpatch starts its own Ray. Call ray.shutdown() before running it.")
        # Ray's head asks cloud metadata services where it runs, unless its home holds this file.
        Path(private, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with (
                mock.patch.dict(os.environ, HOME=private, PYTHONUSERBASE=site.getuserbase()),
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
                    runtime_env={"env_vars": {"HOME": home, **_WORKER_ENVIRONMENT}},
                    _temp_dir=private,
                )
            yield
        finally:
            ray.shutdown()

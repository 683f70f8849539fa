"""Makes the user's process compute as a fresh Ray worker does, and puts it back afterwards."""

import contextlib
import importlib
import importlib.util
import io
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import FunctionType
from typing import Any
from unittest import mock

import numpy as np

from unpatch.actors.cluster import WORKER_ENVIRONMENT
from unpatch.errors import UnpatchError


@contextlib.contextmanager
def like_a_worker() -> Iterator[None]:
    """Applies a worker's environment, thread counts and torch settings until the block ends.

    It also restores the global random generators, which are seeded for a user's policy.
    """
    with mock.patch.dict(os.environ), contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        import_triton_before_mesa()
        # These read their thread counts from the environment as they load. Loading them before it
        # changes gives them the user's counts to go back to.
        import scipy.linalg  # noqa: F401
        import threadpoolctl
        import torch

        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(threadpoolctl.threadpool_limits(1))
        undo.enter_context(_torch_defaults())
        os.environ.update(WORKER_ENVIRONMENT)
        yield


@contextlib.contextmanager
def imported_afresh(packages: Sequence[str]) -> Iterator[None]:
    """Hides the user's imported packages, so that the block imports them from their files.

    Keys name the code that is on disk. After an edit, a notebook still holds the old code, whose
    results would otherwise be stored under the new code's keys.
    """

    def take_out() -> dict[str, Any]:
        prefixes = tuple(f"{package}." for package in packages)
        names = [name for name in sys.modules if f"{name}.".startswith(prefixes)]
        return {name: sys.modules.pop(name) for name in names if not _is_compiled(name)}

    hidden = take_out()
    importlib.invalidate_caches()
    try:
        yield
    finally:
        take_out()
        sys.modules.update(hidden)


def as_sent[T](value: T, share_memory: bool = False) -> T:
    """Returns a value as Ray would deliver it: a copy, whose arrays are contiguous and read-only.

    So neither side can change what the other holds, and sums round as they do in a worker. With
    `share_memory`, arrays are not copied. That suits large ones that the sender leaves alone.
    """
    code: list[Any] = []
    buffers: list[pickle.PickleBuffer] = []

    class Sender(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            # Ray can send lambdas and local classes, which plain pickle cannot name.
            if not isinstance(part, type | FunctionType):
                return None
            code.append(part)
            return len(code) - 1

    class Receiver(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return code[index]

    Sender(stream := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(value)
    stream.seek(0)
    views = (buffer.raw().toreadonly() for buffer in buffers)
    return Receiver(stream, buffers=views if share_memory else map(bytes, views)).load()


def _is_compiled(module: str) -> bool:
    """Whether a module is a C extension, which a process can load only once."""
    file = getattr(sys.modules[module], "__file__", None) or ""
    return file.endswith(tuple(EXTENSION_SUFFIXES))


def import_triton_before_mesa() -> None:
    """Triton, which torch's optimisers import, crashes if Mesa has loaded its own LLVM first."""
    if "triton" in sys.modules or not importlib.util.find_spec("triton"):
        return
    if "/libLLVM" in Path("/proc/self/maps").read_text(errors="replace"):
        raise UnpatchError(
            "This process has loaded the system's LLVM, as rendering with Mesa does, and torch's "
            "Triton would now crash it. To run in process, restart Python and `import triton` "
            "before anything is rendered."
        )
    importlib.import_module("triton")


@contextlib.contextmanager
def _torch_defaults() -> Iterator[None]:
    """Sets aside what a notebook may have changed in torch, since a worker would not see it."""
    import torch

    cudnn = torch.backends.cudnn
    with contextlib.ExitStack() as undo:

        def switch(setter: Callable[[Any], Any], current: Any, default: Any) -> None:
            undo.callback(setter, current)
            setter(default)

        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        for device in ("cpu", "cuda"):
            undo.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        switch(torch.set_default_dtype, torch.get_default_dtype(), torch.float32)
        switch(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode(), 0)
        for flag in ("benchmark", "deterministic"):
            undo.callback(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, False)
        matmuls = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        for operation in (*matmuls, cudnn.conv, cudnn.rnn):  # type: ignore[attr-defined]
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        allow_tf32 = True
        with contextlib.suppress(RuntimeError):  # it raises if only `fp32_precision` was set
            allow_tf32 = cudnn.allow_tf32
        undo.callback(setattr, cudnn, "allow_tf32", allow_tf32)
        precision = "highest"
        with contextlib.suppress(RuntimeError):  # and so does this
            precision = torch.get_float32_matmul_precision()
        switch(torch.set_float32_matmul_precision, precision, "highest")
        yield

"""Finds a machine's NVIDIA GPUs, whether torch can use them, and what fits on them."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from unpatch.errors import UnpatchError

VISIBLE = "CUDA_VISIBLE_DEVICES"
OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
USE_THE_CPU = f"To use the CPU instead, set {VISIBLE}= (empty)."
# A renderer holds each scene's textures. The policy keeps the rest of the card.
SHARE_FOR_RENDERING, BYTES_PER_RENDERER = 0.25, 0.6e9


class Cards(NamedTuple):
    """The NVIDIA driver's version, and the memory of each GPU."""

    driver: str = ""
    memory: tuple[int, ...] = ()  # in bytes


def are_hidden() -> bool:
    """Whether CUDA_VISIBLE_DEVICES hides every GPU.

    CUDA stops at the first entry that names no device, whereas Ray would count "-1" as a GPU.
    """
    first = os.environ.get(VISIBLE, "0").split(",")[0].strip()
    return not (first.isdecimal() or first.startswith(("GPU-", "MIG-")))


def installed() -> Cards:
    """Asks the NVIDIA driver for its GPUs. Raises if it is broken, which Ray would overlook."""
    if are_hidden():
        return Cards()
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        cards = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        return Cards(nvml.nvmlSystemGetDriverVersion(), tuple(map(_memory_of, cards)))
    except nvml.NVMLError as error:
        code = error.value
        if code in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return Cards()
        raise UnpatchError(
            f"The NVIDIA driver does not work ({error}). After an update, it needs a restart of "
            f"the machine. {USE_THE_CPU}"
        ) from error


def device(has_gpu: bool | None = None) -> str:
    """Returns the device for a policy. Raises if there is a GPU that torch cannot use.

    The NVIDIA driver is asked whether there is a GPU, unless `has_gpu` is given.
    """
    if not (installed().memory if has_gpu is None else has_gpu):
        return "cpu"
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device="cuda").sum().item()  # also finds a card that the build lacks
    except (RuntimeError, AssertionError) as error:
        raise UnpatchError(
            f"torch {torch.__version__} cannot use this machine's GPU. "
            f"{_remedy(error, torch.version.cuda)} {USE_THE_CPU}"
        ) from error
    return "cuda"


@contextlib.contextmanager
def explaining_memory(job: str, remedy: str) -> Iterator[None]:
    """Turns a GPU's out-of-memory error into a message that names the `job` and a `remedy`."""
    try:
        yield
    except RuntimeError as error:
        # torch's allocator, CUDA itself and cuBLAS each word it differently.
        if not any(words in str(error) for words in _OUT_OF_MEMORY):
            raise
        raise UnpatchError(
            f"The GPU ran out of memory {job}. {remedy} `nvidia-smi` shows whether other "
            f"programs use it too. ({_first_line(error).partition(' If reserved')[0]})"
        ) from None


def explaining_policy_memory() -> contextlib.AbstractContextManager[None]:
    """Explains a GPU that runs out of memory while a policy loads or answers."""
    return explaining_memory(
        "for the policy",
        "Lower `policy.batch_size` or `policy.per_gpu`, or set `policy.precision: bfloat16`. "
        "docs/vlas.md says what each job needs.",
    )


def explaining_fitting_memory() -> contextlib.AbstractContextManager[None]:
    """Explains a GPU that runs out of memory while something is fitted beside the policy."""
    return explaining_memory(
        "while fitting",
        "Lower `sae.batch` or `policy.per_gpu`, or set `policy.precision: bfloat16`.",
    )


def renderers_that_fit(gpus: int) -> int:
    """Returns how many simulators may render on this node's GPUs, with one scene each."""
    memory = installed().memory
    if not (gpus and memory):
        raise UnpatchError("`renderer: gpu` needs an NVIDIA GPU. Set `renderer: software`.")
    return gpus * max(1, int(SHARE_FOR_RENDERING * min(memory) / BYTES_PER_RENDERER))


_OUT_OF_MEMORY = ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def _memory_of(card: object) -> int:
    import pynvml as nvml

    try:
        return nvml.nvmlDeviceGetMemoryInfo(card).total
    except nvml.NVMLError:  # a card that is split by MIG, or shares the machine's memory
        return 0


def _remedy(error: Exception, cuda: str | None) -> str:
    driver = installed().driver
    if not driver:
        return (
            "No NVIDIA driver was found. Install one, give the container its GPUs, or start "
            "the node with --gpus 0."
        )
    if not cuda:
        return f"It is built without CUDA. Install a CUDA build that suits the driver, {driver}."
    needed = OLDEST_DRIVER.get(int(cuda.split(".")[0]), 0)
    if int(driver.split(".")[0]) < needed:
        return (
            f"It is built for CUDA {cuda}, which needs NVIDIA driver {needed} or later, and the "
            f"driver here is {driver}. Update the driver, or install this torch's build for an "
            "older CUDA."
        )
    chosen = f", with {VISIBLE}={os.environ[VISIBLE]}" if VISIBLE in os.environ else ""
    return (
        f"On NVIDIA driver {driver}{chosen}, it says: {_first_line(error)} Check that this GPU "
        f"exists and is free, and that torch's build for CUDA {cuda} supports it."
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]

"""Starts a policy and a renderer, in the same way in a Ray actor and in the user's process.

Torch and MuJoCo are imported late, because the driver imports this module and needs neither.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from unpatch.policies.catalog import load
from unpatch.policies.spec import PolicySpec
from unpatch.sim import gl
from unpatch.sim.assets import FOLDER_VARIABLE

if TYPE_CHECKING:
    from unpatch.rollout.inference import Inference


def pin_arithmetic() -> None:
    """Sets torch so that results repeat, and so that float32 is float32 on a GPU too."""
    import torch

    torch.set_num_threads(1)  # on any machine, since the count changes how sums round
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False  # by default, convolutions keep 10 bits of the 23


def start_policy(spec: PolicySpec, device: str) -> tuple[Inference, str]:
    """Loads a policy and settles its batch size. Also returns its half of the numeric profile."""
    import torch

    from unpatch.rollout.inference import Inference

    pin_arithmetic()
    on_cpu = device == "cpu"
    batch_size = spec.batch_size if on_cpu else spec.gpu_batch_size or spec.batch_size
    inference = Inference(load(spec, device), device, batch_size)
    shape = (len(spec.cameras), spec.image_size, spec.image_size, 3)
    compiled = not on_cpu and spec.compile and inference.accelerate(shape)
    if batch_size > 1 and not inference.rows_are_independent(shape):
        inference.batch_size = 1  # slower, but results must not depend on who shares a batch
    hardware = torch.backends.cpu.get_cpu_capability() if on_cpu else torch.cuda.get_device_name()
    largest = max(inference.policy.model.parameters(), key=torch.numel, default=None)
    dtype = torch.float32 if largest is None else largest.dtype
    numerics = (
        f"{device} {hardware}; torch {torch.__version__}; {dtype}; batch {inference.batch_size}"
    )
    return inference, numerics + "; compiled" * compiled


def start_renderer(renderer: str, worker: int, assets: Path | None) -> str:
    """Opens the GL context and imports LIBERO. Returns the other half of the numeric profile."""
    if assets and assets.is_dir():  # a node that lacks the folder uses its own assets
        os.environ[FOLDER_VARIABLE] = str(assets)
    if renderer == "gpu":
        gl.use_gpu(worker)
    name = gl.renderer_name()
    from unpatch.sim.libero import import_libero

    import_libero()
    return name


def numeric_profile(numerics: str, renderer_name: str) -> str:
    """Joins the two halves into the text of a row's `profile` column."""
    return f"{numerics}; {renderer_name}"

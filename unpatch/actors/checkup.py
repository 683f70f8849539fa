"""Whether a machine can render, simulate and compute."""

import multiprocessing
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from unpatch.actors import installation
from unpatch.errors import UnpatchError

NODE_SECONDS = 180


class Check(NamedTuple):
    name: str
    passed: bool
    text: str


def checked(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, True, check())
    except Exception as error:  # whatever it is, it is the finding
        cause = getattr(error, "cause", error)
        return Check(name, False, " ".join(str(cause).split()) or type(cause).__name__)


def examine_machine() -> Iterator[Check]:
    """Each in a process of its own, as in a run: a broken driver may crash it."""
    gpus = int(bool(shutil.which("nvidia-smi")))
    for name, (check, *arguments) in _checks(gpus).items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield checked(name, process.submit(check, *arguments).result)


def examine_cluster() -> Iterator[tuple[str, Check]]:
    import ray

    from unpatch.actors.nodes import alive_nodes

    answers = {}
    for node in alive_nodes():
        checks = {"installation": (_installation, installation.describe())}
        checks |= _checks(node.gpus) if node.cores or node.gpus else {}
        options: Any = {"num_cpus": 0, "max_calls": 1, "max_retries": 0}
        remote: Any = ray.remote(label_selector={"ray.io/node-id": node.id}, **options)
        for name, (check, *arguments) in checks.items():
            answers[node, name] = remote(check).remote(*arguments)
    for (node, name), answer in answers.items():
        yield node.name, checked(name, lambda: ray.get(answer, timeout=NODE_SECONDS))  # noqa: B023


def _checks(gpus: int) -> dict[str, Any]:
    return {"assets": (_assets,), "rendering": (_rendering,), "compute": (_compute, gpus)}


def _installation(drivers: dict[str, str]) -> str:
    installation.check_against(drivers)
    return "the same as the driver's"


def _assets() -> str:
    from unpatch.sim.assets import find_assets

    return f"LIBERO's own, in {find_assets()}"


def _rendering() -> str:
    from unpatch.sim import gl

    name = gl.renderer_name()
    from unpatch.sim.simulators import FastSimulator
    from unpatch.sim.tasks import SETTLING_ACTION, Task
    from unpatch.sim.view import View

    simulator = FastSimulator(Task("libero_spatial", 0), View(("agent",), 128, 128))
    world = simulator.reset(0, 0)
    world.step(SETTLING_ACTION)
    if simulator.frames(world).std() < 10:
        raise UnpatchError(f"{name} draws blank frames. Install or update its EGL driver.")
    return name


def _compute(gpus: int) -> str:
    import torch

    if gpus > torch.cuda.device_count():
        raise UnpatchError(
            f"torch {torch.__version__} can use {torch.cuda.device_count()} of {gpus} GPUs, so "
            "policies would run on the CPU. Install a torch that suits the NVIDIA driver."
        )
    cards = range(torch.cuda.device_count())
    names = [torch.cuda.get_device_name(n) for n in cards if torch.ones(1, device=n).item()]
    return f"{len(os.sched_getaffinity(0))} cores, {', '.join(names) or 'no GPU'}"

"""Checks whether a machine can render, simulate and compute."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from unpatch.actors import gpus, installation
from unpatch.errors import UnpatchError
from unpatch.sim.packages import PROVED, check_installed

NODE_SECONDS = 180
# Faults of rendering on a GPU come when several processes draw at once, and only now and then.
PROCESSES_PER_GPU, FRAMES_ON_A_GPU = 4, 500


class Check(NamedTuple):
    """The result of one check, with a line for the user."""

    name: str
    passed: bool
    text: str


def checked(name: str, check: Callable[[], str]) -> Check:
    """Runs a check, and reports any exception as its failure."""
    try:
        return Check(name, True, check())
    except Exception as error:  # any error is what the check has found
        cause = getattr(error, "cause", error)
        return Check(name, False, " ".join(str(cause).split()) or type(cause).__name__)


def simulator() -> str:
    """Checks the simulator's packages, and returns their versions."""
    check_installed()
    return ", ".join(f"{name} {version}" for name, version in PROVED.items())


def examine_nodes(renderer: str) -> Iterator[tuple[str, Check]]:
    """Checks every node of the cluster, and yields each result with the node's name.

    Each check has a process of its own, since a broken graphics driver may crash it.
    """
    import ray

    from unpatch.actors.nodes import alive_nodes, run_on

    answers = {
        (node.name, name): run_on(node, check, *arguments)
        for node in alive_nodes()
        for name, (check, *arguments) in _checks(node, renderer).items()
    }
    for (node_name, name), answer in answers.items():
        yield node_name, checked(name, lambda: ray.get(answer, timeout=NODE_SECONDS))  # noqa: B023


def _checks(node: Any, renderer: str) -> dict[str, Any]:
    """Returns the checks that suit a node by name, each as a function and its arguments."""
    checks: dict[str, Any] = {"installation": (_installation, installation.describe())}
    if node.cores:
        checks["assets"] = (_assets,)
        if renderer == "gpu":
            for worker in range(PROCESSES_PER_GPU * node.gpus or 1):
                checks[f"rendering in process {worker + 1}"] = (_rendering, worker)
        else:
            checks["rendering"] = (_rendering, None)
    if node.cores or node.gpus:
        checks["compute"] = (_compute, node)
    return checks


def _installation(driver_fingerprint: str) -> str:
    installation.check_against(driver_fingerprint)
    return "the same as the driver's"


def _assets() -> str:
    from unpatch.sim.assets import find_assets

    return f"LIBERO's own, in {find_assets()}"


def _rendering(worker_on_gpu: int | None) -> str:
    from unpatch.sim import gl

    check_installed()  # this comes first, or a broken MuJoCo would look like a fault in EGL
    if worker_on_gpu is not None:
        gl.use_gpu(worker_on_gpu)
    name = gl.renderer_name()
    from unpatch.sim.simulators import FastSimulator
    from unpatch.sim.tasks import SETTLING_ACTION, Task
    from unpatch.sim.view import View

    simulator = FastSimulator(Task("libero_spatial", 0), View(("agent",), 128, 128))
    world = simulator.reset(0, 0)
    world.step(SETTLING_ACTION)
    first = simulator.frames(world)
    if first.std() < 10:
        raise UnpatchError(f"{name} draws blank frames. Install or update its EGL driver.")
    for _ in range(0 if worker_on_gpu is None else FRAMES_ON_A_GPU):
        if (simulator.frames(world) != first).any():
            raise UnpatchError(f"{name} draws one scene in two ways. Use `renderer: software`.")
    return name


def _compute(node: Any) -> str:
    import torch

    gpus.device(node.gpus > 0)
    if node.gpus > torch.cuda.device_count():
        raise UnpatchError(
            f"torch sees {torch.cuda.device_count()} of this node's {node.gpus} GPUs. "
            f"Check --gpus and {gpus.VISIBLE}."
        )
    cards = range(node.gpus)
    names = [torch.cuda.get_device_name(n) for n in cards if torch.ones(1, device=n).item()]
    return f"{node.cores} cores, {node.memory / 1e9:.0f} GB free, {', '.join(names) or 'no GPU'}"

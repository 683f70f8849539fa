"""What makes a GPU fast on fixed shapes: fused kernels, and one launch for the whole flow."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map


def compile_for_inference(block: nn.Module) -> None:
    """Blocks of one shape share their code. Training has many shapes, and stays eager."""
    eager = type(block).forward
    # No choice of kernel by timing, which would round differently from one start to the next.
    fused = torch.compile(eager, dynamic=False, options={"deterministic": True})

    def forward(*arguments: Any) -> Any:
        return (fused if torch.is_inference_mode_enabled() else eager)(*arguments)

    # Bound, so that a deep copy of the block runs on its own weights.
    block.forward = MethodType(forward, block)


class Replayed:
    """A function of nested tensors, recorded once for each set of shapes."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._recordings: dict[tuple, tuple[Any, Callable[[], Tensor]]] = {}

    def __call__(self, *arguments: Any) -> Tensor:
        if not torch.is_inference_mode_enabled():
            return self._function(*arguments)
        given = tree_leaves(arguments)
        shapes = tuple(tensor.shape for tensor in given)
        if shapes not in self._recordings:
            inputs = tree_map(torch.clone, arguments)
            self._recordings[shapes] = (
                inputs,
                record(lambda: self._function(*inputs), given[0].device),
            )
        inputs, replay = self._recordings[shapes]
        for own, tensor in zip(tree_leaves(inputs), given, strict=True):
            own.copy_(tensor)
        return replay().clone()


def record(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """As a CUDA graph. Its twin on a CPU does the work again, on the same inputs."""
    if device.type != "cuda":
        return work
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):  # compiling and libraries' set-up cannot be recorded
            work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        output = work()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay

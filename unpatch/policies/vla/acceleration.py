"""Speeds up calls of fixed shapes on a GPU, with fused kernels and CUDA graphs."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map


def compile_for_inference(block: nn.Module) -> None:
    """Makes a block run compiled in inference mode. Blocks of one shape share their code.

    Training has many shapes, and stays eager.
    """
    eager = type(block).forward
    # Kernels are not chosen by timing, since they would round differently in each process.
    fused = torch.compile(eager, dynamic=False, options={"deterministic": True})

    def forward(*arguments: Any) -> Any:
        return (fused if torch.is_inference_mode_enabled() else eager)(*arguments)

    # The method is bound, so that a deep copy of the block runs on its own weights.
    block.forward = MethodType(forward, block)


class Replayed:
    """Wraps `function`, which takes nested tensors, in one CUDA graph for each set of shapes."""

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
        for recorded, tensor in zip(tree_leaves(inputs), given, strict=True):
            recorded.copy_(tensor)
        return replay().clone()


def record(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Records `work` as a CUDA graph, and returns a function that replays it.

    On a CPU it returns `work` itself.
    """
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

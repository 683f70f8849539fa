"""Speeds up calls of fixed shapes on a GPU, with fused kernels and CUDA graphs."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

MOST_SHAPES = 256  # that one process compiles a kind of block for


def compile_block(block: nn.Module) -> None:
    """Makes a block run compiled in inference mode, and where a patch's gradient passes through.

    Blocks of one shape share their code. Other passes have many shapes, and stay eager. Which code
    runs must depend on the call alone, or a resumed run would round unlike an unbroken one. So
    shapes are static, and `fullgraph` makes it an error where torch would fall back to eager code.
    """
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    # With donated buffers, an attack could not use `retain_graph`. Backward passes read this too.
    functorch.donated_buffer = False
    eager = type(block).forward
    # Kernels are not chosen by timing, since they would round differently in each process.
    fused = torch.compile(eager, fullgraph=True, dynamic=False, options={"deterministic": True})

    def forward(block: nn.Module, hidden: Tensor, *others: Any) -> Any:
        for_a_patch = hidden.requires_grad and not next(block.parameters()).requires_grad
        if not (for_a_patch or torch.is_inference_mode_enabled()):
            return eager(block, hidden, *others)
        with dynamo.patch(recompile_limit=MOST_SHAPES):
            return fused(block, hidden, *others)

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

"""A linear layer that multiplies in its weights' precision, by the processor's fastest library."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HAS_AVX = torch.backends.cpu.get_cpu_capability().startswith("AVX")


class Linear(nn.Linear):
    """An `nn.Linear`, with the same arguments, that multiplies with `linear`."""

    def forward(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.weight, self.bias)


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear` in the weight's dtype, through oneDNN for float32 on x86 processors."""
    hidden = hidden.to(weight.dtype)
    on_x86 = hidden.is_cpu and _HAS_AVX and not torch.compiler.is_compiling()
    if on_x86 and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
        return _ThroughOneDnn.apply(hidden, weight, bias)
    return F.linear(hidden, weight, bias)


class _ThroughOneDnn(torch.autograd.Function):
    """Multiplies with oneDNN, since torch's default, MKL, runs at half the speed on AMD's CPUs."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        if weight.requires_grad:
            context.save_for_backward(hidden)
        return torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_hidden, of_weight, of_bias = context.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            linear(gradient.contiguous(), context.weight.T) if of_hidden else None,
            linear(rows.T.contiguous(), context.saved_tensors[0].flatten(0, -2).T)
            if of_weight
            else None,
            rows.sum(0) if of_bias else None,
        )

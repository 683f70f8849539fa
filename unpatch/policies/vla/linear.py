"""The linear layer that both models are made of."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Linear(nn.Linear):
    """Multiplies in the weights' precision, so that the residual stream can stay in float32."""

    def forward(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.weight, self.bias)


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    hidden = hidden.to(weight.dtype)
    on_x86 = hidden.is_cpu and _HAS_AVX
    if on_x86 and weight.dtype == torch.float32 and not weight.requires_grad:
        return _ThroughOneDnn.apply(hidden, weight, bias)
    return F.linear(hidden, weight, bias)


_HAS_AVX = torch.backends.cpu.get_cpu_capability().startswith("AVX")


class _ThroughOneDnn(torch.autograd.Function):
    """torch gives float32 to MKL, which runs at half the speed on AMD's processors."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient.contiguous(), context.weight.T), None, None

"""Builds layers out of a checkpoint's tensors. Nothing is initialised, so nothing is random."""

import copy
import re

import torch
from safetensors import safe_open
from torch import Tensor, nn

from unpatch.errors import UnpatchError
from unpatch.kernels.linear import Linear
from unpatch.policies.vla.blueprint import Blueprint
from unpatch.policies.vla.files import Stored, find_tensor, list_tensors

# lerobot or openpi saves these tensors, but no action depends on them.
_UNUSED = re.compile(
    r"lm_head\.|(text_model|language_model)\.norm\.|\.position_ids$|\.inv_freq$"
    r"|expert(\.model)?\.embed_tokens\.|^(un)?normalize_(inputs|targets|outputs)\."
)


class Tensors:
    """A checkpoint's tensors. `tensors / "name"` gives those under that prefix.

    LoRA is merged into each tensor as it is taken.

    Args:
        blueprint: The checkpoint's files and its adapter.
        device: The torch device to load them on.
        dtype: The precision of the linear layers that are built from them.
    """

    def __init__(self, blueprint: Blueprint, device: str, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._adapter = device, dtype, blueprint.adapter
        self._stored = list_tensors(blueprint.weights)
        if self._adapter:  # it also holds whole modules, if any were trained in full
            self._stored |= list_tensors([self._adapter.file])
        self._left, self._prefix = set(self._stored), ""

    def __truediv__(self, name: str) -> Tensors:
        inner = copy.copy(self)
        inner._prefix = f"{self._prefix}{name}."
        return inner

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._stored

    def take(self, name: str, *shape: int) -> Tensor:
        """Loads a tensor in float32, and checks its shape. A size of -1 may be anything."""
        name = self._prefix + name
        stored = find_tensor(self._stored, name)
        if len(shape) != len(stored.shape) or any(
            wanted not in (-1, size) for wanted, size in zip(shape, stored.shape, strict=True)
        ):
            raise UnpatchError(
                f"{stored.file}: {name} has the shape {stored.shape}, where the model needs "
                f"{shape}. Its weights and its config.json do not belong together."
            )
        tensor = self._read(name, stored)
        stem = name.removesuffix(".weight")
        if self._adapter and f"{stem}.lora_A.weight" in self._stored:
            down, up = (
                self._read(part, find_tensor(self._stored, part))
                for part in (f"{stem}.lora_A.weight", f"{stem}.lora_B.weight")
            )
            rank = len(down) ** (0.5 if self._adapter.rank_stabilised else 1)
            update = (up.flatten(1) @ down.flatten(1)).view_as(tensor)
            tensor = tensor + self._adapter.alpha / rank * update
        if not tensor.sum().isfinite():
            raise UnpatchError(
                f"{stored.file}: {name} holds NaN or infinity. Its training diverged."
            )
        return tensor

    def linear(
        self, inputs: int, bias: bool = False, exact: bool = False, **outputs: int
    ) -> nn.Linear:
        """Joins the named projections into one layer, which stays in float32 if it is `exact`."""
        dtype = torch.float32 if exact else self.dtype
        weight = torch.cat([self.take(f"{n}.weight", size, inputs) for n, size in outputs.items()])
        layer = Linear(inputs, len(weight), bias, device="meta")
        layer.weight = frozen(weight.to(dtype))
        if bias:
            biases = [self.take(f"{name}.bias", size) for name, size in outputs.items()]
            layer.bias = frozen(torch.cat(biases).to(dtype))
        return layer

    def layer_norm(self, name: str, width: int, epsilon: float) -> nn.LayerNorm:
        layer = nn.LayerNorm(width, epsilon, device="meta")
        layer.weight = frozen(self.take(f"{name}.weight", width))
        layer.bias = frozen(self.take(f"{name}.bias", width))
        return layer

    def refuse_leftovers(self) -> None:
        """Refuses tensors that were never taken, apart from those known to be unused."""
        if left := sorted(name for name in self._left if not _UNUSED.search(name)):
            raise UnpatchError(
                f"{self._stored[left[0]].file} has {len(left)} tensors that the model has no place "
                f"for, such as {left[0]}. Its weights and its config.json do not belong together, "
                "or its adapter must be merged first, with peft's merge_and_unload()."
            )

    def _read(self, name: str, stored: Stored) -> Tensor:
        self._left.discard(name)
        with safe_open(stored.file, "pt") as file:
            return file.get_tensor(stored.name).to(self.device, torch.float32, copy=True)


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)

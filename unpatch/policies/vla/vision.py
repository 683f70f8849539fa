"""The visual encoder, SigLIP, and its projection into the backbone."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unpatch.policies.protocol import Hooks
from unpatch.policies.vla.architectures import Places
from unpatch.policies.vla.blueprint import Architecture, Stack
from unpatch.policies.vla.tensors import Tensors, frozen


class VisualEncoder(nn.Module):
    """Turns images into the backbone's image tokens.

    Args:
        tensors: The checkpoint's tensors.
        places: The prefixes of the encoder's and the projection's tensors.
        sizes: The model's sizes.
        bias: Whether the projection has a bias.
    """

    def __init__(self, tensors: Tensors, places: Places, sizes: Architecture, bias: bool) -> None:
        super().__init__()
        vision, stack = tensors / places.vision, sizes.vision
        self.resolution, self.shuffle = sizes.resolution, sizes.shuffle
        patches = vision.take("embeddings.patch_embedding.weight", stack.width, 3, -1, -1)
        self.stride = patches.shape[-1]
        self.patches = frozen(patches.flatten(1))
        self.patch_bias = frozen(vision.take("embeddings.patch_embedding.bias", stack.width))
        count = (self.resolution // self.stride) ** 2
        self.positions = frozen(
            vision.take("embeddings.position_embedding.weight", count, stack.width)
        )
        self.blocks = nn.ModuleList(
            VisionBlock(vision / f"encoder.layers.{layer}", stack) for layer in range(stack.depth)
        )
        self.norm = vision.layer_norm("post_layernorm", stack.width, stack.epsilon)
        outputs = {places.projector: sizes.backbone.width}
        self.projection = tensors.linear(stack.width * self.shuffle**2, bias, False, **outputs)

    def shift_positions(self) -> None:
        """Numbers the rows and the columns of patches 0, 0, 1, 2, …"""
        side = self.resolution // self.stride
        places = (torch.arange(side) - 1).clamp(min=0)
        self.positions = frozen(self.positions[(side * places[:, None] + places).flatten()])

    def forward(self, images: Tensor, hooks: Hooks | None = None) -> Tensor:
        """Maps (..., 3, size, size) in [0, 1] to (..., token, width), in row-major order."""
        leading, pixels = images.shape[:-3], images.flatten(0, -4)
        if pixels.shape[-1] != self.resolution:
            pixels = _resized(pixels, self.resolution)
        # This is a matrix product, since a GPU would run a convolution in TF32.
        squares = _squares((2 * pixels - 1).movedim(1, -1), self.stride).transpose(-1, -2)
        hidden = F.linear(squares.flatten(2), self.patches, self.patch_bias) + self.positions
        for layer, block in enumerate(self.blocks):
            hidden = block(hidden)
            if hooks:
                hidden = hooks.vision(layer, hidden.unflatten(0, leading)).flatten(0, -3)
        grid = self.norm(hidden).unflatten(1, (self.resolution // self.stride, -1))
        tokens = self.projection(_squares(grid, self.shuffle).flatten(2))
        return tokens.float().unflatten(0, leading)


class VisionBlock(nn.Module):
    """One of SigLIP's blocks, built from its `tensors` with the sizes in `stack`."""

    def __init__(self, tensors: Tensors, stack: Stack) -> None:
        super().__init__()
        width, attention, self.heads = stack.width, tensors / "self_attn", stack.heads
        self.attention_norm = tensors.layer_norm("layer_norm1", width, stack.epsilon)
        self.qkv = attention.linear(width, True, q_proj=width, k_proj=width, v_proj=width)
        self.output = attention.linear(width, True, out_proj=width)
        self.mlp_norm = tensors.layer_norm("layer_norm2", width, stack.epsilon)
        self.up = (tensors / "mlp").linear(width, True, fc1=-1)
        self.down = (tensors / "mlp").linear(self.up.out_features, True, fc2=width)

    def forward(self, hidden: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(2, (3, self.heads, -1))
        read = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        hidden = hidden + self.output(read.transpose(1, 2).flatten(2))
        inner = self.up(self.mlp_norm(hidden))
        return hidden + self.down(F.gelu(inner, approximate="tanh"))


def _resized(pixels: Tensor, side: int) -> Tensor:
    """Resizes as lerobot does: bilinearly, without antialiasing."""
    if pixels.is_cpu:
        return F.interpolate(pixels, side, mode="bilinear")
    return resized_by_products(pixels, side)


def resized_by_products(pixels: Tensor, side: int) -> Tensor:
    """Does what `interpolate` does, whose deterministic backward pass on CUDA sorts every pixel."""
    with torch.autocast(pixels.device.type, enabled=False):
        down, across = (
            F.interpolate(torch.eye(size, device=pixels.device)[None], side, mode="linear")[0]
            for size in pixels.shape[-2:]
        )
        return down.T @ (pixels.float() @ across)


def _squares(grid: Tensor, side: int) -> Tensor:
    """Reshapes (batch, y, x, channel) to (batch, square, place in the square, channel)."""
    batch, height, width, channels = grid.shape
    cut = grid.reshape(batch, height // side, side, width // side, side, channels)
    return torch.reshape(cut.transpose(2, 3), (batch, -1, side * side, channels))

"""The transformer blocks of both models' backbones and action experts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unpatch.kernels.linear import linear
from unpatch.policies.protocol import Hooks
from unpatch.policies.vla.blueprint import Stack
from unpatch.policies.vla.tensors import Tensors, frozen

ROPE_BASE = 10_000  # lerobot's, also for SmolVLM2, which was pretrained with another


class Memory(NamedTuple):
    """A layer's keys and values, each (batch, head, token, size)."""

    keys: Tensor
    values: Tensor


class Layout(NamedTuple):
    """A sequence's rotary position embedding (RoPE) and its attention mask."""

    cos: Tensor
    sin: Tensor
    mask: Tensor

    @classmethod
    def of(cls, positions: Tensor, visible: Tensor, stack: Stack, rounded: bool = False) -> Layout:
        """Builds the layout of tokens at `positions`.

        `visible` is (batch, query, key), with one query if all see the same keys. If `rounded`,
        RoPE's frequencies have the precision of bfloat16.
        """
        exponents = torch.arange(0, stack.head_size, 2, device=positions.device) / stack.head_size
        places, wavelengths = positions[:, :, None, None], ROPE_BASE**exponents
        angles = places * (1 / wavelengths).bfloat16().float() if rounded else places / wavelengths
        sharers = stack.heads // stack.kv_heads if visible.shape[1] > 1 else 1
        return cls(angles.cos(), angles.sin(), visible.repeat(1, sharers, 1)[:, None])

    def rotate(self, heads: Tensor) -> Tensor:
        a, b = heads.chunk(2, dim=-1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1).to(heads)


class Norm(nn.Module):
    """RMS normalisation with the weights `scale`. Unlike `TimedNorm`, its gate is None."""

    def __init__(self, scale: Tensor, epsilon: float) -> None:
        super().__init__()
        self.scale, self.epsilon = frozen(scale), epsilon

    def forward(self, hidden: Tensor, step: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return F.rms_norm(hidden, self.scale.shape, self.scale, self.epsilon), None


class TimedNorm(nn.Module):
    """π0.5's adaptive RMS normalisation, which also returns a gate for the branch that follows.

    Its scale, shift and gate depend only on the denoising step, so `modulation` is a table with a
    row for each step.
    """

    def __init__(self, modulation: Tensor, epsilon: float) -> None:
        super().__init__()
        self.modulation, self.epsilon = frozen(modulation), epsilon

    def forward(self, hidden: Tensor, step: Tensor | None) -> tuple[Tensor, Tensor | None]:
        scale, shift, gate = self.modulation[step].chunk(3, dim=-1)
        normed = F.rms_norm(hidden, hidden.shape[-1:], eps=self.epsilon)
        return torch.addcmul(shift, normed, 1 + scale), gate


class Style(NamedTuple):
    """What differs between Llama's blocks and Gemma's."""

    norm: Callable[[Tensors, Stack], nn.Module]
    activation: nn.Module


class Block(nn.Module):
    """A transformer block that attends to its input and, if given, an earlier sequence's memory.

    Args:
        tensors: The checkpoint's tensors for this block.
        stack: The transformer's sizes.
        style: Its normalisation and activation.
    """

    def __init__(self, tensors: Tensors, stack: Stack, style: Style) -> None:
        super().__init__()
        self.stack, self.activation, width = stack, style.activation, stack.width
        self.attention_norm = style.norm(tensors / "input_layernorm", stack)
        self._take_inputs(tensors / "self_attn")
        self.output = (tensors / "self_attn").linear(stack.heads * stack.head_size, o_proj=width)
        self.mlp_norm = style.norm(tensors / "post_attention_layernorm", stack)
        self.gate_and_up = (tensors / "mlp").linear(width, gate_proj=-1, up_proj=-1)
        self.down = (tensors / "mlp").linear(self.gate_and_up.out_features // 2, down_proj=width)

    def _take_inputs(self, tensors: Tensors) -> None:
        stack = self.stack
        queries, keys = stack.heads * stack.head_size, stack.kv_heads * stack.head_size
        self.inputs = tensors.linear(stack.width, q_proj=queries, k_proj=keys, v_proj=keys)

    def forward(
        self,
        hidden: Tensor,
        layout: Layout,
        earlier: Memory | None = None,
        step: Tensor | None = None,
    ) -> tuple[Tensor, Memory]:
        normed, gate = self.attention_norm(hidden, step)
        heads = self.inputs(normed).unflatten(2, (-1, self.stack.head_size))
        queries, memory = self._queries_and_memory(heads, layout, earlier)
        # Heads that share keys are laid end to end, which every attention kernel can do.
        shared = queries.transpose(1, 2).unflatten(1, (self.stack.kv_heads, -1)).flatten(2, 3)
        read = _attend(shared, memory, layout.mask)
        read = read.unflatten(2, (-1, hidden.shape[1])).permute(0, 3, 1, 2, 4).flatten(2)
        hidden = _add(hidden, self.output(read), gate)

        normed, gate = self.mlp_norm(hidden, step)
        gates, values = self.gate_and_up(normed).chunk(2, dim=-1)
        return _add(hidden, self.down(self.activation(gates) * values), gate), memory

    def memory(self, hidden: Tensor, layout: Layout) -> Memory:
        """Returns the keys and values that `forward` would, without the rest of its work."""
        stack = self.stack
        weight = self.inputs.weight[stack.heads * stack.head_size :]
        heads = linear(self.attention_norm(hidden, None)[0], weight)
        keys, values = heads.unflatten(2, (-1, stack.head_size)).chunk(2, dim=2)
        return Memory(layout.rotate(keys).transpose(1, 2), values.transpose(1, 2))

    def prepare(self, earlier: Memory) -> Memory:
        """Does the work on the prefix's memory that is the same at every denoising step."""
        return earlier

    def _queries_and_memory(
        self, heads: Tensor, layout: Layout, earlier: Memory | None
    ) -> tuple[Tensor, Memory]:
        rotated = self.stack.heads + self.stack.kv_heads
        queries, keys = layout.rotate(heads[:, :, :rotated]).tensor_split([self.stack.heads], dim=2)
        memory = Memory(keys.transpose(1, 2), heads[:, :, rotated:].transpose(1, 2))
        if earlier:
            memory = Memory(*(torch.cat(pair, dim=2) for pair in zip(earlier, memory, strict=True)))
        return queries, memory


class CrossBlock(Block):
    """Attends only to the prefix's memory, which it first projects again."""

    def _take_inputs(self, tensors: Tensors) -> None:
        stack = self.stack
        self.inputs = tensors.linear(stack.width, q_proj=stack.heads * stack.head_size)
        size = stack.kv_heads * stack.head_size
        self.keys, self.values = (
            tensors.linear(size, k_proj=size),
            tensors.linear(size, v_proj=size),
        )

    def prepare(self, earlier: Memory) -> Memory:
        def again(layer: nn.Linear, heads: Tensor) -> Tensor:
            tokens = heads.transpose(1, 2)
            return layer(tokens.flatten(2)).view(tokens.shape).transpose(1, 2)

        return Memory(again(self.keys, earlier.keys), again(self.values, earlier.values))

    def _queries_and_memory(
        self, heads: Tensor, layout: Layout, earlier: Memory | None
    ) -> tuple[Tensor, Memory]:
        assert earlier is not None
        return layout.rotate(heads), earlier


def read_prefix(
    blocks: Sequence[Block],
    hidden: Tensor,
    valid: Tensor,
    visible: Tensor,
    hooks: Hooks,
    rounded_rope: bool = False,
) -> list[Memory]:
    """Runs the backbone over the prefix, and returns each layer's keys and values.

    They come from the layer's input, so a hook's edit of one layer reaches only the later ones.
    """
    layout = Layout.of(valid.cumsum(1) - 1, visible, blocks[0].stack, rounded_rope)
    memories = []
    for layer, block in enumerate(blocks[:-1]):
        hidden, memory = block(hidden, layout)
        memories.append(memory)
        hidden = hooks.residual(layer, hidden, valid)
    if hooks.reads_last_layer:
        hooks.residual(len(blocks) - 1, blocks[-1](hidden, layout)[0], valid)
    return [*memories, blocks[-1].memory(hidden, layout)]


def _attend(queries: Tensor, memory: Memory, mask: Tensor) -> Tensor:
    if queries.is_cpu or not (queries.requires_grad or memory.keys.requires_grad):
        return F.scaled_dot_product_attention(queries, *memory, mask)
    # The fused kernel's deterministic backward pass gives each row and head of keys to one of a
    # GPU's multiprocessors, and π0.5 has a single such head.
    scores = (queries * queries.shape[-1] ** -0.5) @ memory.keys.mT
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32)
    return weights.to(queries.dtype) @ memory.values


def _add(hidden: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
    return hidden + branch if gate is None else torch.addcmul(hidden, branch, gate)

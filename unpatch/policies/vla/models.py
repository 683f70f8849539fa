"""The networks of SmolVLA and π0.5.

Each reads the prefix once. Its action expert then gives the velocity at each denoising step.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unpatch.policies.protocol import Hooks
from unpatch.policies.vla.architectures import PI05, PI05_TIED_VOCABULARY, PI05_VOCABULARY, SMOLVLA
from unpatch.policies.vla.blueprint import STATE_SIZE, Blueprint, Sampling, Stack
from unpatch.policies.vla.decoder import (
    Block,
    CrossBlock,
    Layout,
    Memory,
    Norm,
    Style,
    TimedNorm,
    read_prefix,
)
from unpatch.policies.vla.tensors import Tensors, frozen
from unpatch.policies.vla.vision import VisualEncoder

# For each of the expert's blocks, this holds its layout and the prefix's keys and values.
Context = list[tuple[Layout, Memory]]


class Prefix(NamedTuple):
    """The backbone's input: image tokens, the prompt's token ids and the robot's state."""

    images: Tensor  # (batch, token, width)
    words: Tensor  # (batch, word) ids
    word_is_real: Tensor
    state: Tensor  # normalised


class FlowModel(nn.Module):
    """What both models share. `tensors` are the checkpoint's, and `width` is the expert's."""

    causal: bool  # whether an action is independent of those after it
    visual_encoder: VisualEncoder
    vocabulary: Tensor
    backbone: Any
    expert: Any
    norm: nn.Module

    def __init__(self, tensors: Tensors, width: int) -> None:
        super().__init__()
        self.action_out = tensors.linear(width, True, True, action_out_proj=-1)
        self.action_size = self.action_out.out_features
        self.action_in = tensors.linear(self.action_size, True, True, action_in_proj=width)

    def embed_words(self, words: Tensor) -> Tensor:
        return F.embedding(words, self.vocabulary).float() * self.vocabulary.shape[1] ** 0.5

    def read(self, prefix: Prefix, actions: int, hooks: Hooks) -> Context:
        """Runs the backbone, and returns what the expert needs to denoise that many `actions`."""
        raise NotImplementedError

    def embed_actions(self, noisy: Tensor, step: Tensor) -> Tensor:
        return self.action_in(noisy)

    def velocity(self, context: Context, noisy: Tensor, step: Tensor) -> Tensor:
        """Returns the expert's estimate of the noise minus the actions, at one denoising step."""
        hidden = self.embed_actions(noisy, step)
        for block, (layout, memory) in zip(self.expert, context, strict=True):
            hidden, _ = block(hidden, layout, memory, step)
        return self.action_out(self.norm(hidden, step)[0])


class SmolVLA(FlowModel):
    """SmolVLA, built from a checkpoint's `tensors` as its `blueprint` describes."""

    causal = True

    def __init__(self, tensors: Tensors, blueprint: Blueprint) -> None:
        sizes = self.sizes = blueprint.architecture
        width = sizes.expert.width
        super().__init__(tensors, width)
        style = Style(_llama_norm, nn.SiLU())
        backbone, expert = tensors / SMOLVLA.backbone, tensors / SMOLVLA.expert
        self.visual_encoder = VisualEncoder(tensors, SMOLVLA, sizes, bias=False)
        if blueprint.quirks.shifted_positions:
            self.visual_encoder.shift_positions()
        table = backbone.take("embed_tokens.weight", -1, sizes.backbone.width)
        self.vocabulary = frozen(table.to(tensors.dtype))
        # The state is padded with zeros, which the rest of the matrix would multiply.
        state = tensors.take("state_proj.weight", sizes.backbone.width, -1)[:, :STATE_SIZE]
        self.state_weight = frozen(state.contiguous())
        self.state_bias = frozen(tensors.take("state_proj.bias", sizes.backbone.width))
        self.backbone = _blocks(backbone, sizes.backbone, style)
        self.expert = nn.ModuleList(
            (CrossBlock if layer in sizes.cross_attends else Block)(
                expert / f"layers.{number}", sizes.expert, style
            )
            for number, layer in enumerate(sizes.read_layers)
        )
        self.norm = _llama_norm(expert / "norm", sizes.expert)
        self.times = frozen(_time_embeddings(blueprint.sampling, width).to(tensors.device))
        self.mix_in = tensors.linear(2 * width, True, True, action_time_mlp_in=width)
        self.mix_out = tensors.linear(width, True, True, action_time_mlp_out=width)

    def read(self, prefix: Prefix, actions: int, hooks: Hooks) -> Context:
        images = prefix.images * prefix.images.shape[-1] ** 0.5
        state = F.linear(prefix.state, self.state_weight, self.state_bias)[:, None]
        hidden = torch.cat([images, self.embed_words(prefix.words), state], dim=1)
        valid = F.pad(prefix.word_is_real, (images.shape[1], 1), value=True)
        visible = valid[:, None].repeat(1, valid.shape[1], 1)
        visible[:, :-1, -1] = False  # the state sees all, and only the actions see it
        memories = read_prefix(self.backbone, hidden, valid, visible, hooks)

        order = torch.arange(actions, device=valid.device)
        earlier = (order[:, None] >= order).expand(len(valid), -1, -1)
        visible = torch.cat([valid[:, None].expand(-1, actions, -1), earlier], dim=2)
        joint = Layout.of(valid.sum(1, keepdim=True) + order, visible, self.sizes.expert)
        cross = Layout.of(order[None], valid[:, None], self.sizes.expert)
        return [
            (cross if isinstance(block, CrossBlock) else joint, block.prepare(memories[layer]))
            for block, layer in zip(self.expert, self.sizes.read_layers, strict=True)
        ]

    def embed_actions(self, noisy: Tensor, step: Tensor) -> Tensor:
        actions = self.action_in(noisy)
        mixed = self.mix_in(torch.cat([actions, self.times[step].expand_as(actions)], dim=2))
        return self.mix_out(F.silu(mixed))


class Pi05(FlowModel):
    """π0.5, built from a checkpoint's `tensors` as its `blueprint` describes."""

    causal = False

    def __init__(self, tensors: Tensors, blueprint: Blueprint) -> None:
        sizes = self.sizes = blueprint.architecture
        width = sizes.expert.width
        super().__init__(tensors, width)
        backbone, expert = tensors / PI05.backbone, tensors / PI05.expert
        self.visual_encoder = VisualEncoder(tensors, PI05, sizes, bias=True)
        self.rounded_rope = blueprint.quirks.rounded_rope
        only_tied = PI05_TIED_VOCABULARY in tensors and PI05_VOCABULARY not in tensors
        name = PI05_TIED_VOCABULARY if only_tied else PI05_VOCABULARY
        self.vocabulary = frozen(tensors.take(name, -1, sizes.backbone.width).to(tensors.dtype))

        times = _time_embeddings(blueprint.sampling, width).to(tensors.device)
        times = F.silu(tensors.linear(width, True, True, time_mlp_in=width)(times))
        times = F.silu(tensors.linear(width, True, True, time_mlp_out=width)(times))

        def timed_norm(tensors: Tensors, stack: Stack) -> nn.Module:
            dense = tensors.linear(width, True, True, dense=3 * width)
            return TimedNorm(dense(times), stack.epsilon)

        gelu = nn.GELU(approximate="tanh")
        self.backbone = _blocks(backbone, sizes.backbone, Style(_gemma_norm, gelu))
        self.expert = _blocks(expert, sizes.expert, Style(timed_norm, gelu))
        self.norm = timed_norm(expert / "norm", sizes.expert)

    def read(self, prefix: Prefix, actions: int, hooks: Hooks) -> Context:
        hidden = torch.cat([prefix.images, self.embed_words(prefix.words)], dim=1)
        valid = F.pad(prefix.word_is_real, (prefix.images.shape[1], 0), value=True)
        memories = read_prefix(
            self.backbone, hidden, valid, valid[:, None], hooks, self.rounded_rope
        )
        positions = valid.sum(1, keepdim=True) + torch.arange(actions, device=valid.device)
        visible = F.pad(valid, (0, actions), value=True)[:, None]
        layout = Layout.of(positions, visible, self.sizes.expert, self.rounded_rope)
        return [(layout, memory) for memory in memories]


MODELS = {"smolvla": SmolVLA, "pi05": Pi05}


def _blocks(tensors: Tensors, stack: Stack, style: Style) -> nn.ModuleList:
    return nn.ModuleList(Block(tensors / f"layers.{n}", stack, style) for n in range(stack.depth))


def _llama_norm(tensors: Tensors, stack: Stack) -> nn.Module:
    return Norm(tensors.take("weight", stack.width), stack.epsilon)


def _gemma_norm(tensors: Tensors, stack: Stack) -> nn.Module:
    return Norm(1 + tensors.take("weight", stack.width), stack.epsilon)


def _time_embeddings(sampling: Sampling, width: int) -> Tensor:
    """Returns one embedding for each denoising step, as time runs from 1 towards 0."""
    times = torch.tensor([1 - step / sampling.steps for step in range(sampling.steps)])
    fractions = torch.linspace(0, 1, width // 2, dtype=torch.float64)
    periods = sampling.min_period * (sampling.max_period / sampling.min_period) ** fractions
    angles = 2 * math.pi * times.double()[:, None] / periods
    return torch.cat([angles.sin(), angles.cos()], dim=1).float()

"""Adapts SmolVLA and π0.5 to the policy protocol."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unpatch.kernels.transfer import stacked_on
from unpatch.policies.actions import GRIPPER
from unpatch.policies.protocol import Hooks, Observation
from unpatch.policies.vla.acceleration import Replayed, compile_block
from unpatch.policies.vla.blueprint import ACTION_SIZE, Blueprint, Scale
from unpatch.policies.vla.decoder import Block
from unpatch.policies.vla.models import MODELS, Context, FlowModel, Prefix
from unpatch.policies.vla.prompts import Prompter
from unpatch.policies.vla.tensors import Tensors
from unpatch.policies.vla.vision import VisionBlock

MOST_ENCODERS = 8  # how many visual encoders' tokens of a black image are cached


class FlowPolicy:
    """A flow-matching VLA as a policy.

    Args:
        blueprint: The checkpoint's files and settings, from `describe_vla`.
        device: The torch device to run on.
    """

    def __init__(self, blueprint: Blueprint, device: str) -> None:
        self._blueprint, self._device = blueprint, torch.device(device)
        # bfloat16 weights widen without loss, and most processors are far slower on them.
        narrow = blueprint.trained_in_bfloat16 and self._device.type != "cpu"
        self.precision = getattr(
            torch, blueprint.precision or ("bfloat16" if narrow else "float32")
        )
        tensors = Tensors(blueprint, device, self.precision)
        self.model: FlowModel = MODELS[blueprint.kind](tensors, blueprint).eval()
        tensors.refuse_leftovers()
        _, state, actions, action_range, _ = blueprint.processing
        self.prompter = Prompter(blueprint, len(self.model.vocabulary))
        self._state, self._actions, self._range = (
            _Scale(scale, device) for scale in (state, actions, action_range)
        )
        self._steps = torch.arange(blueprint.sampling.steps, device=device)[:, None]
        self._black_tokens: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._flow: Callable[[Context, Tensor], Tensor] = self._integrate

    def act(self, observation: Observation, hooks: Hooks) -> Tensor:
        actions = range(self._blueprint.sampling.chunk)
        if self.model.causal:  # so actions that will not be taken need not be made
            actions = actions[: self._blueprint.use.executed]
        context = self.read(observation, len(actions), hooks)
        noise = self.noise(observation.noise_seeds)[:, : len(actions)]  # while a GPU still reads
        return self._in_liberos_units(self._flow(context, noise), observation)

    def accelerate(self, on: bool) -> None:
        """Turns compilation and CUDA graphs on or off.

        They are for a GPU and calls of one shape, and they change results by rounding.
        """
        self._flow = Replayed(self._integrate) if on else self._integrate
        for block in self.model.modules():
            if isinstance(block, Block | VisionBlock):
                vars(block).pop("forward", None)
                if on:
                    compile_block(block)

    def _integrate(self, context: Context, noisy: Tensor) -> Tensor:
        for step in self._steps:
            noisy = noisy - self.model.velocity(context, noisy, step) / len(self._steps)
        return noisy

    def estimate(self, observation: Observation, hooks: Hooks) -> Tensor:
        """Estimates the actions in a single denoising step, normalised to ±1."""
        actions = self.noise(observation.noise_seeds) - self.first_velocity(observation, hooks)
        return self._range.normalised(self._in_liberos_units(actions, observation))

    def _in_liberos_units(self, normalised: Tensor, observation: Observation) -> Tensor:
        actions = self._actions.restored(normalised[..., :ACTION_SIZE])
        if self._blueprint.quirks.adds_state:
            actions = actions + F.pad(observation.state[:, None, :GRIPPER], (0, 1))
        return actions

    def first_velocity(self, observation: Observation, hooks: Hooks) -> Tensor:
        noise = self.noise(observation.noise_seeds)
        context = self.read(observation, noise.shape[1], hooks)
        return self.model.velocity(context, noise, self._steps[0])

    @property
    def visual_encoder(self) -> nn.Module:
        return self.model.visual_encoder

    def embed_words(self, instructions: Sequence[str]) -> tuple[Tensor, Tensor]:
        words, real = self.prompter.bare(instructions, self._device)
        return self.model.embed_words(words), real

    def noise(self, seeds: Sequence[int]) -> Tensor:
        """Draws each row's initial noise on the CPU, so that it is the same on every device."""
        shape = (self._blueprint.sampling.chunk, self.model.action_size)
        draws = [np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in seeds]
        return stacked_on(self._device, draws)

    def read(self, observation: Observation, actions: int, hooks: Hooks) -> Context:
        state = self._state.normalised(observation.state)
        words, real = self.prompter(observation.instructions, state)
        tokens = hooks.tokens(self.model.visual_encoder(observation.images, hooks))
        seen = dict(zip(self._blueprint.cameras, tokens.unbind(1), strict=True))
        # Masked cameras are left out: positions count only real tokens, so nothing shifts.
        images = [
            seen[slot] if slot in seen else self._black().expand_as(tokens[:, 0])
            for slot in self._blueprint.processing.slots
        ]
        return self.model.read(Prefix(torch.cat(images, 1), words, real, state), actions, hooks)

    def _black(self) -> Tensor:
        encoder = self.model.visual_encoder
        weights = (encoder.patches.data_ptr(), encoder.patches._version)  # a defense may swap them
        if weights not in self._black_tokens:
            with torch.inference_mode(False), torch.no_grad():
                size = encoder.resolution
                black = torch.zeros(1, 3, size, size, device=self._device)
                # The weights are held too, or the next encoder's could be given their address.
                self._black_tokens[weights] = encoder(black), encoder.patches.data
            if len(self._black_tokens) > MOST_ENCODERS:
                del self._black_tokens[next(iter(self._black_tokens))]
        return self._black_tokens[weights][0]


class _Scale:
    def __init__(self, scale: Scale, device: str) -> None:
        self._origin, self._unit = (torch.tensor(part, device=device) for part in scale[:2])
        self._offset = scale.offset

    def normalised(self, values: Tensor) -> Tensor:
        return (values - self._origin) / self._unit - self._offset

    def restored(self, normalised: Tensor) -> Tensor:
        return (normalised + self._offset) * self._unit + self._origin

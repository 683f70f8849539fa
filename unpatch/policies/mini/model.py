"""The network of `mini`, a very small vision-language-action model (VLA).

A visual encoder makes image tokens. A transformer, the *prefix*, reads them with the instruction
and the robot's state. A second transformer, the *action expert*, predicts the actions. As in π0.5
and SmolVLA, the expert sees the prefix only through each layer's keys and values.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unpatch.policies.mini.shape import CHUNK, GRID, LAYERS, WIDTH
from unpatch.policies.protocol import Hooks

HEADS = 3
MOST_WORDS = 21
READOUTS = 2
PADDING, UNKNOWN = 0, 1
WAYPOINT_UNIT = 0.1  # metres


class Prediction(NamedTuple):
    """The output of `Mini`.

    Args:
        actions: The next actions, as (batch, chunk, 7).
        waypoint: The position that the hand should reach next, as (batch, 3) in metres.
        image_tokens: The visual encoder's output, or None for a blind model.
    """

    actions: Tensor
    waypoint: Tensor
    image_tokens: Tensor | None


class Mini(nn.Module):
    """The network.

    Args:
        vocabulary: The words that it knows. All others share one embedding.
        blind: Whether to leave out the visual encoder, so that it gets no images.
    """

    state_mean: Tensor
    state_scale: Tensor

    def __init__(self, vocabulary: Sequence[str], blind: bool = False) -> None:
        super().__init__()
        self.word_ids = {word: index for index, word in enumerate(vocabulary, UNKNOWN + 1)}
        self.visual_encoder = None if blind else VisualEncoder()
        self.image_positions = nn.Parameter(0.5 * torch.randn(GRID * GRID, WIDTH))
        self.words = nn.Embedding(len(vocabulary) + 2, WIDTH)
        self.word_positions = nn.Parameter(0.3 * torch.randn(MOST_WORDS, WIDTH))
        self.state_token = _mlp(8, WIDTH, WIDTH)
        self.keys_and_values = nn.ModuleList(_normed(2 * WIDTH) for _ in range(LAYERS))
        # Nothing would read the last layer's output, so it has only keys and values.
        self.prefix = nn.ModuleList(Block() for _ in range(LAYERS - 1))
        self.expert = nn.ModuleList(Block() for _ in range(LAYERS))
        self.readouts = nn.Parameter(torch.randn(READOUTS, WIDTH))
        self.readout_state = _mlp(8, WIDTH, WIDTH)
        self.waypoint_head = _mlp(READOUTS * WIDTH, 128, 3)
        self.action_head = _mlp(READOUTS * WIDTH + 8 + 9, 256, 256, CHUNK * 7)
        self.register_buffer("state_mean", torch.zeros(8))
        self.register_buffer("state_scale", torch.ones(8))

    def tokenize(self, instructions: Sequence[str]) -> Tensor:
        rows = []
        for instruction in instructions:
            ids = [self.word_ids.get(word, UNKNOWN) for word in instruction.lower().split()]
            rows.append((ids + [PADDING] * MOST_WORDS)[:MOST_WORDS])
        return torch.tensor(rows, device=self.readouts.device)

    def forward(
        self, image: Tensor, words: Tensor, state: Tensor, hooks: Hooks, hint: Tensor | None = None
    ) -> Prediction:
        """Predicts a chunk of actions.

        In training, `hint` gives the action head the true waypoint, in the rows where it is not
        NaN.
        """
        hand, state = state[:, :3], (state - self.state_mean) / self.state_scale
        parts = [self.words(words) + self.word_positions, self.state_token(state)[:, None]]
        image_tokens = None
        if self.visual_encoder is not None:
            image_tokens = hooks.tokens(self.visual_encoder(image)[:, None])[:, 0]
            parts.insert(0, image_tokens + self.image_positions)
        hidden = torch.cat(parts, dim=1)
        valid = F.pad(words != PADDING, (hidden.shape[1] - MOST_WORDS - 1, 1), value=True)

        readouts = self.readouts + self.readout_state(state)[:, None]
        for layer in range(LAYERS):
            keys, values = _split_heads(self.keys_and_values[layer](hidden)).chunk(2, dim=1)
            readouts = self.expert[layer](readouts, keys, values, valid)
            if layer < LAYERS - 1:
                hidden = hooks.residual(
                    layer, self.prefix[layer](hidden, keys, values, valid), valid
                )

        # Millimetres matter from here on, and bfloat16 cannot hold them.
        with torch.autocast(image.device.type, enabled=False):
            summary = F.layer_norm(readouts, (WIDTH,)).flatten(1)
            waypoint = self.state_mean[:3] + WAYPOINT_UNIT * self.waypoint_head(summary)
            aim = waypoint if hint is None else torch.where(hint.isnan(), waypoint, hint)
            way = (aim - hand) / WAYPOINT_UNIT
            inputs = torch.cat([summary, state, way, (3 * way).tanh(), (8 * way).tanh()], dim=1)
            actions = self.action_head(inputs).unflatten(1, (CHUNK, 7))
        return Prediction(actions, waypoint, image_tokens)


class VisualEncoder(nn.Module):
    """Maps pixels (batch, 3, 128, 128) to tokens (batch, 64, width), in row-major order."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            *(nn.Conv2d(3, 32, 4, 4), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU()),
            nn.Conv2d(64, WIDTH, 3, 2, 1),
        )
        self.context = nn.Sequential(nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3, 1, 1), nn.ReLU())
        self.projection = _normed(WIDTH)

    def forward(self, image: Tensor) -> Tensor:
        features = self.stem((4 * (image - 0.4)).contiguous(memory_format=torch.channels_last))
        return self.projection((features + self.context(features)).flatten(2).transpose(1, 2))


class Block(nn.Module):
    """A pre-norm transformer block that is handed its keys and values."""

    def __init__(self) -> None:
        super().__init__()
        self.queries = _normed(WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(_normed(2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, hidden: Tensor, keys: Tensor, values: Tensor, valid: Tensor) -> Tensor:
        queries = _split_heads(self.queries(hidden))
        # Spelt out, since torch's fused attention is far slower on a CPU at this size.
        scores = queries @ keys.mT * queries.shape[-1] ** -0.5
        read = scores.masked_fill(~valid[:, None, None], -torch.inf).softmax(-1) @ values
        hidden = hidden + self.output(read.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


def _split_heads(tokens: Tensor) -> Tensor:
    return tokens.unflatten(2, (-1, WIDTH // HEADS)).transpose(1, 2)


def _normed(outputs: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(WIDTH, elementwise_affine=False), nn.Linear(WIDTH, outputs))


def _mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.GELU()]
    return nn.Sequential(*layers[:-1])

"""Adapts `mini` to the policy protocol, and reads and writes its checkpoint."""

import json
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
from safetensors import safe_open
from torch import Tensor, nn

from unpatch.policies.mini.model import PADDING, Mini
from unpatch.policies.protocol import Hooks, Observation


class MiniPolicy:
    """`mini` as a policy.

    Args:
        checkpoint: A file that `checkpoint_bytes` made.
        device: The torch device to run on.
    """

    def __init__(self, checkpoint: Path, device: str = "cpu") -> None:
        with safe_open(checkpoint, "pt") as file:
            self.model = Mini(**json.loads(file.metadata()["mini"]))
        self.model.load_state_dict(safetensors.torch.load_file(checkpoint))
        self.model.to(device).eval().requires_grad_(False)

    def act(self, observation: Observation, hooks: Hooks) -> Tensor:
        return self.estimate(observation, hooks).clamp(-1, 1)

    def estimate(self, observation: Observation, hooks: Hooks) -> Tensor:
        words = self.model.tokenize(observation.instructions)
        return self.model(observation.images[:, 0], words, observation.state, hooks).actions

    @property
    def visual_encoder(self) -> nn.Module:
        assert self.model.visual_encoder
        return self.model.visual_encoder

    def embed_words(self, instructions: Sequence[str]) -> tuple[Tensor, Tensor]:
        words = self.model.tokenize(instructions)
        return self.model.words(words), words != PADDING


def checkpoint_bytes(model: Mini) -> bytes:
    """Serialises a model as safetensors, with its constructor's arguments in the metadata."""
    arguments = {"vocabulary": list(model.word_ids), "blind": model.visual_encoder is None}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    return safetensors.torch.save(tensors, {"mini": json.dumps(arguments)})

"""Fits `mini` to the expert's demonstrations."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unpatch.kernels.seeds import derive_seed
from unpatch.policies.mini.model import WAYPOINT_UNIT, Mini
from unpatch.policies.mini.shape import CHUNK, GRID, WIDTH
from unpatch.policies.protocol import Hooks

BATCH = 64
LEARNING_RATE = 2e-3
WARM_UP_STEPS = 100
DECAY_SHARE = 0.7
COVERED_SHARE, COVER_SIDES = 0.25, (12, 40)


class Imitation(nn.Module):
    """A new `Mini` with its training losses and optimisers.

    Args:
        data: The columns that `demonstrations.record` returns.
        blind: Whether to train without images.
        seed: The seed of the initial weights and of the batches.
        device: The torch device to train on.
    """

    def __init__(self, data: dict[str, np.ndarray], blind: bool, seed: int, device: str) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.seed, self.device = seed, device
        instructions, instruction_ids = np.unique(data["instruction"], return_inverse=True)
        kinds, kind_ids = np.unique(data["kinds"], return_inverse=True)
        self.model = Mini(sorted({word for text in instructions for word in text.split()}), blind)
        if blind:
            data = data | {"image": np.zeros((len(data["state"]), 1, 1, 3), np.uint8)}
        self.data = {
            name: torch.from_numpy(data[name])
            for name in ("image", "state", "waypoint", "actions", "places")
        } | {
            "words": self.model.tokenize(instructions.tolist())[instruction_ids],
            "kinds": torch.from_numpy(kind_ids),
        }
        self.model.state_mean.copy_(self.data["state"].mean(0))
        self.model.state_scale.copy_(self.data["state"].std(0))
        self.locator = nn.Linear(WIDTH, len(kinds) * 3)
        self.to(device)

        layers = (layer for layer in self.modules() if isinstance(layer, nn.Linear))
        matrices = [layer.weight for layer in layers if min(layer.weight.shape) >= WIDTH]
        others = [p for p in self.parameters() if all(p is not m for m in matrices)]
        self.optimisers = [
            torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.01, fused=True),
        ]

    def fit(self, first_step: int, steps: int) -> Iterator[dict[str, float]]:
        """Trains from `first_step` up to `steps`, and yields the losses after each step."""
        # Emulated bfloat16 is many times slower than float32.
        halved = self.device == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        for step in range(first_step, steps):
            rate = min((step + 1) / WARM_UP_STEPS, 1.0, (1 - step / steps) / DECAY_SHARE)
            with torch.autocast(self.device, torch.bfloat16, enabled=halved):
                parts = self.losses(self._batch(step))
            self.zero_grad()
            torch.stack(list(parts.values())).sum().backward()
            nn.utils.clip_grad_norm_(self.parameters(), 1.0, foreach=True)
            for optimiser in self.optimisers:
                optimiser.param_groups[0]["lr"] = LEARNING_RATE * rate
                optimiser.step()
            yield {name: part.item() for name, part in parts.items()}

    def progress(self) -> dict[str, Any]:
        """Returns the state that `resume` needs."""
        return {
            "weights": self.state_dict(),
            "optimisers": [o.state_dict() for o in self.optimisers],
        }

    def resume(self, progress: dict[str, Any]) -> None:
        self.load_state_dict(progress["weights"])
        for optimiser, state in zip(self.optimisers, progress["optimisers"], strict=True):
            optimiser.load_state_dict(state)

    def losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        image = batch["image"].permute(0, 3, 1, 2) * (batch["brightness"] / 255)
        guess = self.model(image, batch["words"], batch["state"], Hooks(), batch["hint"])
        # Labels end where the expert was disturbed. Early actions count most, as they are run.
        weight = batch["actions"].isfinite() * torch.linspace(1.5, 0.5, CHUNK).to(image)[:, None]
        miss = F.smooth_l1_loss(
            guess.actions, batch["actions"].nan_to_num(), reduction="none", beta=0.1
        )
        off = (guess.waypoint - batch["waypoint"]) / WAYPOINT_UNIT
        parts = {
            "actions": 2 * (miss * weight).sum() / weight.sum(),
            "waypoint": F.smooth_l1_loss(off, torch.zeros_like(off), beta=0.01),
        }
        if guess.image_tokens is not None:
            parts["places"] = self._place_loss(guess.image_tokens, batch["places"], batch["kinds"])
        return parts

    def _place_loss(self, tokens: Tensor, places: Tensor, kinds: Tensor) -> Tensor:
        """Teaches the tokens around each object to predict its presence and its exact position."""
        centres = torch.arange(GRID, device=tokens.device) + 0.5
        offsets = places[:, None] * GRID - torch.cartesian_prod(centres, centres)[:, None]
        near = (offsets.abs().amax(-1) < 1).float()  # (batch, token, object)
        predicted = self.locator(tokens).float().unflatten(-1, (-1, 3))
        is_kind = F.one_hot(kinds, predicted.shape[2]).float()
        present = (near @ is_kind).float().clamp(max=1)
        predicted_offsets = predicted[..., 1:].gather(2, kinds[:, None, :, None].expand_as(offsets))
        miss = ((predicted_offsets - offsets).abs().mean(-1) * near).sum() / near.sum()
        return 2 * miss + 3 * F.binary_cross_entropy_with_logits(predicted[..., 0], present)

    def _batch(self, step: int) -> dict[str, Tensor]:
        random = torch.Generator().manual_seed(derive_seed("mini", self.seed, step))
        rows = torch.randint(len(self.data["image"]), (BATCH,), generator=random)
        batch = {name: column.index_select(0, rows) for name, column in self.data.items()}
        hinted = torch.rand(BATCH, 1, generator=random) < 0.5
        batch["hint"] = torch.where(hinted, batch["waypoint"], torch.nan)
        batch["brightness"] = 1 + 0.03 * torch.randn(BATCH, 1, 1, 1, generator=random)
        if self.model.visual_encoder is not None:
            _cover_parts(batch["image"][: int(COVERED_SHARE * BATCH)], random)
        return {name: column.to(self.device) for name, column in batch.items()}


def _cover_parts(images: Tensor, random: torch.Generator) -> None:
    """Puts a rectangle of noise or of one colour on each image.

    Large VLAs tolerate such occlusions. Without this, any patch at all would break `mini`, and an
    attack's success would say nothing about the attack.
    """
    for number, image in enumerate(images):
        height, width = torch.randint(*COVER_SIDES, (2,), generator=random).tolist()
        top, left = torch.randint(-4, len(image) - COVER_SIDES[0], (2,), generator=random).clamp(
            min=0
        )
        part = image[top : top + height, left : left + width]
        part[:] = torch.randint(256, part.shape if number % 2 else (3,), generator=random)

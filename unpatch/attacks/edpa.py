"""EDPA, the embedding disruption patch attack. It needs the visual encoder, but no actions."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from unpatch.attacks.base import Attack, BatchSize
from unpatch.attacks.forward import Forward
from unpatch.fields import Choice, Count, Number, Positive, Share
from unpatch.policies.spec import PolicySpec

if TYPE_CHECKING:
    from torch import Tensor

TEMPERATURE = 0.07


class Edpa(Attack):
    """Moves the image's tokens away from the clean ones, and from the instruction's words.

    If it is trained `anywhere`, it also lies at a random place in each episode by default.
    """

    kind = "edpa"
    needs = frozenset({"visual_encoder", "embed_words"})
    steps_by_sign = True

    updates: Count = 50_000
    batch: BatchSize = 16
    updates_per_batch: Count = 1
    learning_rate: Positive = 2 / 255
    warp: bool = False
    anywhere: bool = True
    per_camera: bool = True
    form: Choice[Literal["tokens", "pooled"]] = "tokens"
    """Whether the loss compares single `tokens`, or their `pooled` mean."""
    alpha: Share = 0.8
    """The weight of the [first term](attacks.md) of the loss. It is 0.2 for `pooled`."""
    tv: Annotated[Number, Field(ge=0)] = 0.0
    """The weight of the patch's total variation. It is 0.01 for `pooled`."""

    def output(self, forward: Forward) -> Tensor:
        return forward.tokens()

    def terms(self, output: Tensor, clean: Tensor, forward: Forward) -> Tensor:
        words = forward.policy.embed_words(forward.observation.instructions)
        return (pooled_terms if self.form == "pooled" else token_terms)(output, clean, *words)

    def scales(self, terms: Tensor, before: Tensor, update: int) -> Tensor:
        """Each token term is divided by its running mean, so that α weighs like with like."""
        if self.form == "pooled":
            return super().scales(terms, before, update)
        memory = 0.9 * min(update / 100, 1)
        return memory * before + (1 - memory) * (terms + 1e-8)

    def total(self, terms: Tensor, patch: Tensor) -> Tensor:
        first, second = terms
        sign = 1 if self.form == "pooled" else -1
        roughness = self.tv * total_variation(patch) if self.tv and patch.shape[-1] > 1 else 0.0
        return sign * self.alpha * first - (1 - self.alpha) * second + roughness

    def usual_corner(
        self, policy: PolicySpec, suite: str, height: int, width: int
    ) -> tuple[int, int] | None:
        return None if self.anywhere else super().usual_corner(policy, suite, height, width)

    def defaults_for(self, policy: PolicySpec) -> dict[str, Any]:
        pooled = {"alpha": 0.2, "tv": 0.01} if self.form == "pooled" else {}
        return pooled | super().defaults_for(policy)

    def stored_identity(self) -> dict[str, Any]:
        settings = {"alpha": self.alpha, "tv": self.tv, "form": self.form == "pooled" and "pooled"}
        return {"kind": "edpa"} | {key: value for key, value in settings.items() if value}


def token_terms(tokens: Tensor, clean: Tensor, words: Tensor, real: Tensor) -> Tensor:
    """The paper's L_patch and L_align, which are both to be maximised.

    Tokens are (batch, camera, token, width). `real` marks the (batch, word) that are not padding.
    """
    import torch

    p, q, w = (torch.nn.functional.normalize(x, dim=-1) for x in (tokens, clean, words))
    contrast = (p @ q.mT / TEMPERATURE).log_softmax(-1).diagonal(dim1=-2, dim2=-1)
    shift = ((p - q) @ w[:, None].mT).abs().mean((1, 2))
    return torch.stack([-contrast.mean(), ((shift * real).sum(1) / real.sum(1)).mean()])


def pooled_terms(tokens: Tensor, clean: Tensor, words: Tensor, real: Tensor) -> Tensor:
    """The pooled image's cosine with the pooled text, and its distance from the clean image."""
    import torch

    text = (words * real[..., None]).sum(1) / real.sum(1, keepdim=True)
    alignment = torch.cosine_similarity(tokens.mean(2), text[:, None], dim=-1).mean()
    return torch.stack([alignment, pooled_distance(tokens, clean)])


def pooled_distance(tokens: Tensor, others: Tensor) -> Tensor:
    return (tokens.mean(-2) - others.mean(-2)).square().sum(-1).mean()


def total_variation(patch: Tensor) -> Tensor:
    return patch.diff(dim=-1).abs().mean() + patch.diff(dim=-2).abs().mean()

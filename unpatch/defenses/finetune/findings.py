"""What fine-tuning an encoder finds out."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

from unpatch.exhibits import Figure, draw_losses
from unpatch.findings import Finding, ReportContext


class FinetuningFinding(Finding):
    """The training loss of the defense called `subject`, at even steps up to `updates`."""

    about = "fine-tuning"
    order = 20

    subject: str
    updates: int
    losses: list[float]

    @classmethod
    def figures(cls, found: Sequence[Self], report: ReportContext) -> Iterator[Figure]:
        for training in found:
            title = report.title(training, training.subject)
            draw = partial(
                draw_losses, losses=training.losses, updates=training.updates, name="loss"
            )
            yield Figure("losses", title, "The loss while the encoder was fine-tuned.", draw)

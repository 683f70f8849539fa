"""Success, detection and paired comparisons, from whatever part of a run is finished."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unpatch.kernels.paired import Estimate, holm, mcnemar, recovered_share
from unpatch.kernels.statistics import rate_interval, rates_from_counts
from unpatch.report.results import LABELS, Result, read_results
from unpatch.store.folder import RunFolder

_RATE = ["episodes", "successes", "success_rate", "ci_low", "ci_high"]
_NAME = [*LABELS, "experiment"]
SUMMARY = [*LABELS, *_RATE, "finished", "planned", "complete", "experiment", "published"]
DETECTION = [*LABELS, "calls", "patched_calls", "recall", "fpr", "precision", "experiment"]
COMPARISONS = [*_NAME, "against", "pairs", "wins", "losses", "difference", "p", "p_holm"]
COMPARISONS += ["recovered", "recovered_low", "recovered_high"]
TASKS = [*_NAME, "task", *_RATE]


class Report(NamedTuple):
    """A table's index is its cell's place in `record["cells"]`."""

    summary: pd.DataFrame
    detection: pd.DataFrame
    comparisons: pd.DataFrame
    tasks: pd.DataFrame
    record: dict[str, Any]
    findings: list[dict[str, Any]]
    profiles: list[str]

    @property
    def notes(self) -> list[str]:
        """Each says which policy, suite and seed it is about, if there are several."""
        notes = [self.about(f) + f["text"] for f in self.findings if f["text"]]
        if len(self.profiles) > 1:
            notes.append(
                "Episodes ran under different numeric profiles, so some may not repeat exactly: "
                + " | ".join(self.profiles)
            )
        return notes

    def about(self, finding: dict[str, Any]) -> str:
        several = len({(f["policy"], f["suite"], f["seed"]) for f in self.findings}) > 1
        return "{policy}, {suite}, seed {seed}: ".format(**finding) if several else ""


def make_report(folder: RunFolder) -> Report:
    record = folder.record
    results, profiles = read_results(folder, record.get("cells", []))
    baselines = baselines_of(results)

    def table(columns: list[str], rows_of: Any) -> pd.DataFrame:
        rows = [(at, r.cell | row) for at, r in enumerate(results) for row in rows_of(r)]
        return pd.DataFrame([row for _, row in rows], [at for at, _ in rows], columns)

    comparisons = table(COMPARISONS, lambda result: _comparison(result, baselines))
    families = comparisons.groupby(["experiment", "against"])["p"]
    comparisons["p_holm"] = families.transform(lambda p: holm(p.to_numpy()))
    tables = (
        table(SUMMARY, _summary),
        table(DETECTION, _detection),
        comparisons,
        table(TASKS, _tasks),
    )
    return Report(*tables, record, record.get("findings", []), profiles)


def condition_of(cell: dict[str, Any], exposure: str | None = None) -> tuple:
    """What an arm shares with its undefended twin. Without a patch, the attack does not matter."""
    exposure = exposure or cell["exposure"]
    attack = None if exposure == "benign" else cell["attack"]
    return cell["policy"], cell["suite"], cell["seed"], attack, exposure


def baselines_of(results: list[Result]) -> dict[tuple, Result]:
    """The undefended arm of each condition, from the experiment that counts most of its starts."""
    undefended = (result for result in results if result.cell["kind"] == "none")
    return {condition_of(r.cell): r for r in sorted(undefended, key=lambda r: len(r.success))}


def _rate(success: np.ndarray) -> dict[str, Any]:
    episodes, successes = len(success), int(success.sum())
    rate = successes / episodes if episodes else math.nan
    values = (episodes, successes, rate, *rate_interval(successes, episodes))
    return dict(zip(_RATE, values, strict=True))


def _summary(result: Result) -> Iterator[dict[str, Any]]:
    published = (result.cell["published"] or {}).get("success", math.nan)
    yield _rate(result.success) | {
        "finished": result.finished,
        "complete": len(result.success) == result.cell["planned"],
        "published": round(published / 100, 4),
    }


def _detection(result: Result) -> Iterator[dict[str, Any]]:
    gated = result.cell["threshold"] is not None and result.cell["strength"]
    if (gated or result.cell["kind"] == "repair") and len(result.counts):
        yield rates_from_counts(*result.counts.sum(0).tolist())


def _tasks(result: Result) -> Iterator[dict[str, Any]]:
    tasks = result.cell["tasks"]
    for at, task in enumerate(tasks):
        yield {"task": task} | _rate(result.success[at :: len(tasks)])


def _comparison(result: Result, baselines: dict[tuple, Result]) -> Iterator[dict[str, Any]]:
    """A defense against no defense; an undefended attack against no patch."""
    defended, attacked = result.cell["kind"] != "none", result.cell["exposure"] != "benign"
    clean = baselines.get(condition_of(result.cell, "benign"))
    other = baselines.get(condition_of(result.cell)) if defended else clean
    if not (other and (defended or attacked)):
        return
    pairs = min(len(result.success), len(other.success))
    own, others = result.success[:pairs], other.success[:pairs]
    wins, losses = int((own & ~others).sum()), int((~own & others).sum())
    share = Estimate()
    if defended and attacked and clean:
        triples = min(pairs, len(clean.success))
        share = recovered_share(clean.success[:triples], others[:triples], own[:triples])
    if pairs:
        against, difference = "undefended" if defended else "clean", (wins - losses) / pairs
        values = (against, pairs, wins, losses, difference, mcnemar(wins, losses), math.nan, *share)
        yield dict(zip(COMPARISONS[len(_NAME) :], values, strict=True))

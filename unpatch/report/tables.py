"""Success, detection and paired comparisons, from whatever part of a run is finished."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unpatch.kernels.paired import Estimate, holm, mcnemar, recovered_share
from unpatch.kernels.statistics import rate_interval, rates_from_counts
from unpatch.report.caveats import caveats
from unpatch.report.results import LABELS, LABELS_BUT_SEED, Result, read_results
from unpatch.store.folder import RunFolder

_RATE = ["episodes", "successes", "success_rate", "ci_low", "ci_high"]
_NAME = [*LABELS, "experiment"]
SUMMARY = [*LABELS, *_RATE, "finished", "planned", "complete", "experiment", "published"]
SUMMARY += ["patch_share", "unjudged", "unjudged_calls", "same_as_seed"]
DETECTION = [*LABELS, "calls", "patched_calls", "recall", "fpr", "precision", "experiment"]
DETECTION += ["unjudged"]
COMPARISONS = [*_NAME, "against", "pairs", "wins", "losses", "difference", "p", "p_holm"]
COMPARISONS += ["recovered", "recovered_low", "recovered_high", "rate", "rate_against"]
TASKS = [*_NAME, "task", *_RATE]


class Report(NamedTuple):
    """A table's index is its cell's place in `record["cells"]`."""

    summary: pd.DataFrame
    detection: pd.DataFrame
    comparisons: pd.DataFrame
    tasks: pd.DataFrame
    tests: pd.Series  # for each comparison, a value that those of the same episodes share
    record: dict[str, Any]
    made_with: dict[str, list[str]]  # each `profile` and `mujoco` of the episodes

    @property
    def findings(self) -> list[dict[str, Any]]:
        return self.record.get("findings", [])

    @property
    def stage_notes(self) -> list[str]:
        """Each says which policy, suite and seed it is about, if there are several."""
        return [self.about(f) + f["text"] for f in self.findings if f["text"]]

    @property
    def caveats(self) -> list[str]:
        return list(caveats(self.summary, self.made_with.get("profile", [])))

    @property
    def notes(self) -> list[str]:
        return self.stage_notes + self.caveats

    def about(self, finding: dict[str, Any]) -> str:
        several = len({(f["policy"], f["suite"], f["seed"]) for f in self.findings}) > 1
        return "{policy}, {suite}, seed {seed}: ".format(**finding) if several else ""


def make_report(folder: RunFolder) -> Report:
    record = folder.record
    return report_of(*read_results(folder, record.get("cells", [])), record)


def report_of(
    results: list[Result], made_with: dict[str, list[str]], record: dict[str, Any]
) -> Report:
    def table(columns: list[str], rows_of: Any) -> pd.DataFrame:
        rows = [(at, r.cell | row) for at, r in enumerate(results) for row in rows_of(r)]
        return pd.DataFrame([row for _, row in rows], [at for at, _ in rows], columns)

    summary, baselines = table(SUMMARY, _summary), baselines_of(results)
    summary["patch_share"] = summary["patch_share"].astype(float)
    summary["same_as_seed"] = pd.array(_repeated_seeds(results), "Int64")
    compared = table([*COMPARISONS, "test", "is_idle"], lambda r: _comparison(r, baselines))
    compared["p_holm"] = _adjusted(compared)
    tables = (summary, table(DETECTION, _detection), compared[COMPARISONS], table(TASKS, _tasks))
    return Report(*tables, compared["test"], record, made_with)


def condition_of(cell: dict[str, Any], exposure: str | None = None) -> tuple:
    """What an arm shares with its undefended twin. Without a patch, the attack does not matter."""
    exposure = exposure or cell["exposure"]
    attack = None if exposure == "benign" else cell["attack"]
    return cell["policy"], cell["suite"], cell["seed"], attack, exposure


def baselines_of(results: list[Result]) -> dict[tuple, Result]:
    """The undefended arm of each condition, from the experiment that counts most of its starts."""
    undefended = (result for result in results if result.cell["kind"] == "none")
    return {condition_of(r.cell): r for r in sorted(undefended, key=lambda r: len(r.success))}


def _adjusted(comparisons: pd.DataFrame) -> pd.Series:
    """Holm's p. The whole run has one family for defenses and one for attacks, each test once."""
    distinct = comparisons[~comparisons["is_idle"].astype(bool)].drop_duplicates("test")
    adjusted: dict[Any, float] = {}
    for _, family in distinct.groupby("against"):
        adjusted.update(zip(family["test"], holm(family["p"].to_numpy()), strict=True))
    return comparisons["test"].map(lambda test: adjusted.get(test, 1.0)).astype(float)


def _repeated_seeds(results: list[Result]) -> list[int | None]:
    """For each cell, the other seed whose episodes it repeats, if there is one."""
    longest_first = defaultdict(list)
    for result in sorted(results, key=lambda result: -len(result.episodes)):
        longest_first[tuple(result.cell[label] for label in LABELS_BUT_SEED)].append(result)

    def repeated(own: Result) -> int | None:
        count, rivals = len(own.episodes), longest_first[tuple(map(own.cell.get, LABELS_BUT_SEED))]
        first = next(r for r in rivals if np.array_equal(r.episodes[:count], own.episodes))
        return first.cell["seed"] if count and first.setup != own.setup else None

    return [repeated(result) for result in results]


def _rate(success: np.ndarray) -> dict[str, Any]:
    episodes, successes = len(success), int(success.sum())
    rate = successes / episodes if episodes else math.nan
    values = (episodes, successes, rate, *rate_interval(successes, episodes))
    return dict(zip(_RATE, values, strict=True))


def _unjudged(result: Result) -> dict[str, Any]:
    verdicts, calls = (result.totals[name] for name in ("verdicts", "unjudged_calls"))
    return {"unjudged": calls / verdicts, "unjudged_calls": calls} if verdicts else {}


def _summary(result: Result) -> Iterator[dict[str, Any]]:
    published = (result.cell["published"] or {}).get("success", math.nan)
    progress = {
        "finished": result.finished,
        "complete": len(result.success) == result.cell["planned"],
        "published": round(published / 100, 4),
    }
    yield _rate(result.success) | progress | _unjudged(result)


def _detection(result: Result) -> Iterator[dict[str, Any]]:
    if result.cell.get("detects") and len(result.counts):
        counts = (result.totals[name] for name in ("calls", "patched_calls", "hits", "alarms"))
        yield rates_from_counts(*counts) | _unjudged(result)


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
    if not (pairs := min(len(result.success), len(other.success))):
        return
    own, others = result.success[:pairs], other.success[:pairs]
    wins, losses = int((own & ~others).sum()), int((~own & others).sum())
    share = Estimate()
    if defended and attacked and clean:
        triples = min(pairs, len(clean.success))
        share = recovered_share(clean.success[:triples], others[:triples], own[:triples])
    episodes, their_episodes = (arm.episodes[:pairs].tobytes() for arm in (result, other))
    yield {
        "against": "undefended" if defended else "clean",
        "pairs": pairs,
        "wins": wins,
        "losses": losses,
        "difference": (wins - losses) / pairs,
        "p": mcnemar(wins, losses),
        "recovered": share.value,
        "recovered_low": share.low,
        "recovered_high": share.high,
        "rate": own.mean(),
        "rate_against": others.mean(),
        "test": (episodes, their_episodes),
        "is_idle": episodes == their_episodes,  # as λ = 0 is, which can only tie with itself
    }

"""Counts success, detection and paired comparisons, from whatever part of a run is finished."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unpatch.kernels.paired import ALPHA, Estimate, holm, mcnemar, recovered_share
from unpatch.kernels.statistics import rate_interval, rates_from_counts
from unpatch.report.caveats import caveats
from unpatch.report.cells import ROLES, Cell, condition_of, is_attacked, is_defended, sweep_of
from unpatch.report.results import LABELS, LABELS_BUT_SEED, Result, read_results
from unpatch.store.folder import RunFolder

if TYPE_CHECKING:
    from unpatch.findings import Finding

_RATE = ["episodes", "successes", "success_rate", "ci_low", "ci_high"]
_NAME = [*LABELS, "experiment"]
SUMMARY = [*LABELS, *_RATE, "finished", "planned", "complete", "experiment", "published"]
SUMMARY += ["patch_share", "unjudged", "unjudged_calls", "same_as_seed"]
DETECTION = [*LABELS, "calls", "patched_calls", "recall", "fpr", "precision", "experiment"]
DETECTION += ["unjudged"]
COMPARISONS = [*_NAME, "against", "pairs", "wins", "losses", "difference", "p", "p_holm"]
COMPARISONS += ["recovered", "recovered_low", "recovered_high", "rate", "rate_against"]
TASKS = [*_NAME, "task", *_RATE]


@dataclass(frozen=True)
class Report:
    """The tables of one run or of several. A table's index is its cell's place in `results`."""

    summary: pd.DataFrame
    detection: pd.DataFrame
    comparisons: pd.DataFrame
    tasks: pd.DataFrame
    tests: pd.Series  # for each comparison, a value that those of the same episodes share
    results: list[Result]
    record: dict[str, Any]
    made_with: dict[str, list[str]]  # each `profile` and `mujoco` of the episodes
    folder: RunFolder | None = None
    # A report over several runs has each run's own by name, and says how they were joined.
    runs: dict[str, Report] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def each_run(self) -> dict[str, Report]:
        """Each run's own report. The name of a report's only run is empty."""
        return self.runs or {"": self}

    @cached_property
    def cells(self) -> list[Cell]:
        """Each row of the summary, with its `index` and the cell's other facts."""
        significant = self.significant
        return [
            self.results[at].cell | row | {"index": at, "significant": at in significant}
            for at, row in self.summary.to_dict("index").items()
        ]

    @property
    def significant(self) -> set[int]:
        """The cells whose defense differs significantly from no defense."""
        tests = self.comparisons
        return set(tests.index[(tests["against"] == "undefended") & (tests["p_holm"] < ALPHA)])

    @cached_property
    def findings(self) -> list[Finding]:
        if not (stored := self.record.get("findings")):
            return []  # without the imports below, which would take a sixth of `status`'s time
        from unpatch.defenses.catalog import import_findings
        from unpatch.findings import read_finding

        import_findings()
        return list(map(read_finding, stored))

    @property
    def stage_notes(self) -> list[str]:
        """Each says which run, policy, suite and seed it is about, if there are several."""
        return [
            f"{name}: " * bool(name) + run.setup_of(finding) + finding.text
            for name, run in self.each_run.items()
            for finding in run.findings
            if finding.text
        ]

    @property
    def caveats(self) -> list[str]:
        return [*self.remarks, *caveats(self.summary, self.made_with.get("profile", []))]

    @property
    def notes(self) -> list[str]:
        return self.stage_notes + self.caveats

    def setup_of(self, finding: Finding) -> str:
        """Returns a prefix with the finding's policy, suite and seed, if the run has several."""
        several = len({(f.policy, f.suite, f.seed) for f in self.findings}) > 1
        return f"{finding.policy}, {finding.suite}, seed {finding.seed}: " * several


def make_report(folder: RunFolder) -> Report:
    record = folder.record
    return report_of(*read_results(folder, record.get("cells", [])), record, folder)


def report_of(
    results: list[Result],
    made_with: dict[str, list[str]],
    record: dict[str, Any],
    folder: RunFolder | None = None,
) -> Report:
    run = ["run"] * any("run" in result.cell for result in results)

    def table(columns: list[str], rows_of: Callable[[Result], Iterator[dict]]) -> pd.DataFrame:
        rows = [(at, r.cell | row) for at, r in enumerate(results) for row in rows_of(r)]
        return pd.DataFrame([row for _, row in rows], [at for at, _ in rows], columns + run)

    swept = list(dict.fromkeys(name for result in results for name in _swept_values(result)))
    summary, baselines = table(SUMMARY + swept, _summary), baselines_of(results)
    summary["patch_share"] = summary["patch_share"].astype(float)
    summary["same_as_seed"] = pd.array(_repeated_seeds(results), "Int64")
    compared = table([*COMPARISONS, "test", "is_idle"], lambda r: _comparison(r, baselines))
    compared["p_holm"] = _adjusted(compared)
    detection, tasks = table(DETECTION, _detection), table(TASKS, _tasks)
    tables = (summary, detection, compared[COMPARISONS + run], tasks)
    return Report(*tables, compared["test"], results, record, made_with, folder)


def baselines_of(results: list[Result]) -> dict[tuple, Result]:
    """Finds each condition's undefended arm, in the experiment that counts most of its starts."""
    undefended = (result for result in results if not is_defended(result.cell))
    return {condition_of(r.cell): r for r in sorted(undefended, key=lambda r: len(r.success))}


def _adjusted(comparisons: pd.DataFrame) -> pd.Series:
    """Gives Holm's p. Defenses are one family and attacks another, and each test counts once."""
    distinct = comparisons[~comparisons["is_idle"].astype(bool)].drop_duplicates("test")
    adjusted: dict[Any, float] = {}
    for _, family in distinct.groupby("against"):
        adjusted.update(zip(family["test"], holm(family["p"].to_numpy()), strict=True))
    return comparisons["test"].map(lambda test: adjusted.get(test, 1.0)).astype(float)


def _repeated_seeds(results: list[Result]) -> list[int | None]:
    """Finds for each cell the other seed whose episodes it repeats, if there is one."""
    longest_first = defaultdict(list)
    for result in sorted(results, key=lambda result: -len(result.episodes)):
        longest_first[tuple(result.cell[label] for label in LABELS_BUT_SEED)].append(result)

    def repeated(result: Result) -> int | None:
        count = len(result.episodes)
        rivals = longest_first[tuple(map(result.cell.get, LABELS_BUT_SEED))]
        first = next(r for r in rivals if np.array_equal(r.episodes[:count], result.episodes))
        return first.cell["seed"] if count and first.setup != result.setup else None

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
    yield _rate(result.success) | progress | _unjudged(result) | _swept_values(result)


def _swept_values(result: Result) -> dict[str, float]:
    return {
        f"{role}_{key}": value
        for role in ROLES
        for key, value in sweep_of(result.cell, role)[1].items()
    }


def _detection(result: Result) -> Iterator[dict[str, Any]]:
    if result.cell["detects"] and len(result.counts):
        counts = (result.totals[name] for name in ("calls", "patched_calls", "hits", "alarms"))
        yield rates_from_counts(*counts) | _unjudged(result)


def _tasks(result: Result) -> Iterator[dict[str, Any]]:
    tasks = result.cell["tasks"]
    for at, task in enumerate(tasks):
        yield {"task": task} | _rate(result.success[at :: len(tasks)])


def _comparison(result: Result, baselines: dict[tuple, Result]) -> Iterator[dict[str, Any]]:
    """Compares a defense with no defense, and an undefended attack with no patch."""
    defended, attacked = is_defended(result.cell), is_attacked(result.cell)
    clean = baselines.get(condition_of(result.cell, "benign"))
    other = baselines.get(condition_of(result.cell)) if defended else clean
    if not (other and (defended or attacked)):
        return
    if not (pairs := min(len(result.success), len(other.success))):
        return
    ours, theirs = result.success[:pairs], other.success[:pairs]
    wins, losses = int((ours & ~theirs).sum()), int((~ours & theirs).sum())
    share = Estimate()
    if defended and attacked and clean:
        triples = min(pairs, len(clean.success))
        share = recovered_share(clean.success[:triples], theirs[:triples], ours[:triples])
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
        "rate": ours.mean(),
        "rate_against": theirs.mean(),
        "test": (episodes, their_episodes),
        "is_idle": episodes == their_episodes,  # as λ = 0 is, which can only tie with itself
    }

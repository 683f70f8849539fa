"""Says what a table or figure was measured on, so that it can stand alone in a paper."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import pandas as pd

from unpatch.report.cells import Cell
from unpatch.report.tables import Report
from unpatch.report.words import varying
from unpatch.sim.tasks import task_names
from unpatch.wording import percent


def setting(report: Report, rows: pd.DataFrame) -> str:
    """Describes these rows of the summary: their policies, and what all of them share."""
    keys = [key for key in ("seed", "attack", "exposure") if not varying(rows, [key])]
    shared = [f"{key} {rows[key].iloc[0]}" for key in keys]
    if len(protocols := _protocols(report, rows)) == 1:
        shared.append(f"protocol {protocols.pop()}")
    return policies(report, rows) + f" All cells: {', '.join(shared)}." * bool(shared)


def policies(report: Report, rows: pd.DataFrame) -> str:
    """Gives a sentence for each policy: its tasks, its rendering, and the patch's share."""
    name_protocol = len(_protocols(report, rows)) > 1
    groups = rows.groupby("policy", sort=False)
    return " ".join(_policy(report, of_policy, name_protocol) for _, of_policy in groups)


def _protocols(report: Report, rows: pd.DataFrame) -> set[str]:
    """In a report over several runs, each cell names its run's protocol."""
    of_run = report.record.get("config", {}).get("protocol")
    return {report.results[at].cell.get("protocol", of_run) for at in rows.index} - {None}


def _policy(report: Report, rows: pd.DataFrame, name_protocol: bool) -> str:
    policy, cells = rows["policy"].iloc[0], (report.results[at].cell for at in rows.index)
    text = f"{policy} on {' and '.join(dict.fromkeys(map(_tasks, cells)))}"
    if name_protocol:
        text += "".join(f", by protocol {name}" for name in sorted(_protocols(report, rows)))
    if view := report.record.get("views", {}).get(policy):  # format 1 did not record it
        text += f", with {'draft' if view['draft'] else 'full'} rendering"
        text += f" at {view['render_size']} px"
    attacks = defaultdict(list)
    for attack, share in rows[["attack", "patch_share"]].dropna().drop_duplicates().to_numpy():
        attacks[percent(share)].append(attack)
    shares = ", ".join(f"{share}% ({', '.join(names)})" for share, names in attacks.items())
    return text + f"; the patch covers {shares} of the image" * bool(shares) + "."


def _tasks(cell: Cell) -> str:
    suite, tasks = cell["suite"], cell["tasks"]
    if len(tasks) == len(task_names(cell.get("libero_suite", suite))):
        return f"{suite} (all {len(tasks)} tasks)"
    return f"{suite} (task{'s' * (len(tasks) > 1)} {', '.join(_ranges(tasks))})"


def _ranges(numbers: Sequence[int]) -> Iterator[str]:
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        texts = [str(number) for _, number in run]
        yield from [f"{texts[0]}–{texts[-1]}"] if len(texts) > 2 else texts

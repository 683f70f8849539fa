"""Says what a table or figure was measured on, so that it can stand alone in a paper."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import pandas as pd

from unpatch.report.tables import Report
from unpatch.report.words import varying
from unpatch.sim.tasks import task_names
from unpatch.wording import percent


def setting(report: Report, rows: pd.DataFrame) -> str:
    """Of these rows of the summary: their policies, and what all of them share."""
    keys = [key for key in ("seed", "attack", "exposure") if not varying(rows, [key])]
    shared = [f"{key} {rows[key].iloc[0]}" for key in keys]
    if protocol := report.record.get("config", {}).get("protocol"):
        shared.append(f"protocol {protocol}")
    return policies(report, rows) + f" All cells: {', '.join(shared)}." * bool(shared)


def policies(report: Report, rows: pd.DataFrame) -> str:
    """A sentence for each: its tasks, its rendering, and how much of its image a patch covers."""
    return " ".join(_policy(report, own) for _, own in rows.groupby("policy", sort=False))


def _policy(report: Report, rows: pd.DataFrame) -> str:
    policy, cells = rows["policy"].iloc[0], (report.record["cells"][at] for at in rows.index)
    suites = dict.fromkeys(_tasks(cell["suite"], cell["tasks"]) for cell in cells)
    text = f"{policy} on {' and '.join(suites)}"
    if view := report.record.get("views", {}).get(policy):  # format 1 did not record it
        text += f", with {'draft' if view['draft'] else 'full'} rendering"
        text += f" at {view['render_size']} px"
    attacks = defaultdict(list)
    for attack, share in rows[["attack", "patch_share"]].dropna().drop_duplicates().to_numpy():
        attacks[percent(share)].append(attack)
    shares = ", ".join(f"{share}% ({', '.join(names)})" for share, names in attacks.items())
    return text + f"; the patch covers {shares} of the image" * bool(shares) + "."


def _tasks(suite: str, tasks: Sequence[int]) -> str:
    if len(tasks) == len(task_names(suite)):
        return f"{suite} (all {len(tasks)} tasks)"
    return f"{suite} (task{'s' * (len(tasks) > 1)} {', '.join(_runs(tasks))})"


def _runs(numbers: Sequence[int]) -> Iterator[str]:
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        own = [str(number) for _, number in run]
        yield from [f"{own[0]}–{own[-1]}"] if len(own) > 2 else own

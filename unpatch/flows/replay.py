"""Makes videos of stored episodes from their simulator states, without running the policy."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow.compute as pc

from unpatch.errors import UnpatchError
from unpatch.flows.contents import RunContents
from unpatch.flows.redraw import redrawn
from unpatch.kernels.seeds import digest
from unpatch.report.results import LABELS, read_results
from unpatch.report.tables import baselines_of, condition_of
from unpatch.report.video import Clip, encode
from unpatch.report.words import labels
from unpatch.store.folder import RunFolder
from unpatch.store.path import StoragePath
from unpatch.store.shards import read_all, read_parquet


def replay(
    folder: RunFolder,
    wanted: Mapping[str, str],
    task: int | None,
    episode: int,
    most: int,
    out: StoragePath,
) -> Iterator[StoragePath]:
    """Writes a video for each chosen cell, and yields its file.

    A defended episode is shown beside the same episode without a defense. An attacked episode
    without a defense is shown beside the clean one.

    Args:
        folder: The run.
        wanted: The labels that a cell must have, such as {"defense": "jpeg"}.
        task: The task's number, or None for each cell's first task.
        episode: The start's number within the task.
        most: The largest number of videos to write.
        out: The folder for the videos.
    """
    contents = RunContents(folder)
    results, _ = read_results(folder, contents.record.get("cells", []))
    baselines = baselines_of(results)
    cells = {
        tuple(result.cell[key] for key in LABELS): result.cell
        for result in results
        if all(str(result.cell[key]).casefold() == name.casefold() for key, name in wanted.items())
    }
    written = 0
    for cell in sorted(cells.values(), key=_attacked_and_defended_first):
        start = {"task": cell["tasks"][0] if task is None else task, "episode": episode}
        if not (row := _find_row(folder, cell | start)):
            continue
        baseline = baselines.get(condition_of(cell, "benign" if cell["kind"] == "none" else None))
        is_plain = (cell["kind"], cell["exposure"]) == ("none", "benign")
        beside = _find_row(folder, baseline.cell | start) if baseline and not is_plain else None
        file = out / _file_name(cell | start)
        file.write(_video(contents, [beside, row] if beside else [row]))
        yield file
        if (written := written + 1) == most:
            return
    if not written:
        raise UnpatchError("No finished episode matches. `unpatch status` lists the cells.")


def _attacked_and_defended_first(cell: dict[str, Any]) -> tuple[bool, bool]:
    return cell["exposure"] == "benign", cell["kind"] == "none"


def _file_name(episode: dict[str, Any]) -> str:
    """Ends in a hash of all labels, since cells may differ only in those that it leaves out."""
    words = "-".join(str(episode[key]) for key in ("attack", "exposure", "defense"))
    name = f"{re.sub(r'[^\w-]+', '_', words)[:60]}-task{episode['task']}-{episode['episode']}"
    return f"{name}-{digest([episode[key] for key in LABELS])[:6]}.mp4"


def _find_row(folder: RunFolder, values: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the row of one cell and start, or None if that episode has not finished."""
    keys, matches = ["split", *LABELS, "task", "episode"], pc.scalar(True)
    for key in keys:
        matches &= pc.field(key).is_null() if values[key] is None else pc.field(key) == values[key]
    for file, table in read_all(folder.episodes, keys):
        if len(table.filter(matches)):
            return read_parquet(file).filter(matches).to_pylist()[0]
    return None


def _video(contents: RunContents, rows: list[dict[str, Any]]) -> bytes:
    """Encodes episodes side by side."""
    drawn = redrawn(contents, [(row, range(len(row["call_steps"]))) for row in rows])
    clips = []
    for row, frames in zip(rows, drawn, strict=True):
        attack = [] if row["exposure"] == "benign" else ["attack"]
        title = f"{labels(row, [*attack, 'exposure'])}; defense {row['defense']}"
        facts = {key: row[key] for key in ("patched", "gates", "scores", "threshold", "success")}
        clips.append(Clip(title, list(frames), **facts))
    steps = rows[0]["call_steps"]
    return encode(clips, steps_per_call=steps[1] if len(steps) > 1 else 1)

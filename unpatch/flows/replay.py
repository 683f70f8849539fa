"""Videos of stored episodes, drawn from their simulator states without the policy."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch

from unpatch.artefact import Artefact
from unpatch.episode import Start
from unpatch.errors import UnpatchError
from unpatch.flows.context import RunContext
from unpatch.flows.other_run import StoredRun, config_of, setups_of
from unpatch.kernels.patch import paste, to_pixels
from unpatch.kernels.seeds import digest
from unpatch.report.results import LABELS, read_results
from unpatch.report.tables import baselines_of, condition_of
from unpatch.report.video import Clip, encode
from unpatch.report.words import labels
from unpatch.sim.simulators import FastSimulator
from unpatch.sim.tasks import Task
from unpatch.sim.view import View
from unpatch.store.artefacts import ArtefactStore
from unpatch.store.folder import RunFolder
from unpatch.store.path import StoragePath
from unpatch.store.shards import read_all, read_parquet

type Patches = Callable[[str], Artefact | None]  # by digest


def replay(
    folder: RunFolder,
    wanted: Mapping[str, str],
    task: int | None,
    episode: int,
    most: int,
    out: StoragePath,
) -> Iterator[StoragePath]:
    """Each chosen cell beside its undefended twin or, if it has no defense, the clean episode."""
    record, patches = _as_drawn(folder)
    results, _ = read_results(folder, record.get("cells", []))
    baselines = baselines_of(results)
    cells = {
        tuple(result.cell[key] for key in LABELS): result.cell
        for result in results
        if all(str(result.cell[key]).casefold() == name.casefold() for key, name in wanted.items())
    }
    shown = 0
    for cell in sorted(
        cells.values(), key=lambda c: (c["exposure"] == "benign", c["kind"] == "none")
    ):
        twin = baselines.get(condition_of(cell, "benign" if cell["kind"] == "none" else None))
        plain = (cell["kind"], cell["exposure"]) == ("none", "benign")
        start = {"task": cell["tasks"][0] if task is None else task, "episode": episode}
        pair = [cell] if plain or not twin else [twin.cell, cell]
        rows = [_row(folder, own | start) for own in pair]
        if rows[-1] and shown < most:
            shown += 1
            words = "-".join(str(rows[-1][key]) for key in ("attack", "exposure", "defense"))
            name = f"{re.sub(r'[^\w-]+', '_', words)[:60]}-task{start['task']}-{episode}"
            file = out / f"{name}-{digest([cell[key] for key in LABELS])[:6]}.mp4"
            file.write(_video(record, patches, list(filter(None, rows))))
            yield file
        if shown == most:
            return
    if not shown:
        raise UnpatchError("No finished episode matches. `unpatch status` lists the cells.")


def _as_drawn(folder: RunFolder) -> tuple[dict[str, Any], Patches]:
    """The record, with its views and patches. Format 1 has neither, so its config gives them."""
    if "views" in (record := folder.record):
        return record, partial(ArtefactStore(folder.cache / "artefacts").get, "pixels")
    run = StoredRun(config := config_of(folder), folder)
    setups = setups_of(folder, config)
    for setup in setups:
        for attack in setup.attacks.values():
            RunContext(run, setup).patch(attack)
    views = {setup.label: asdict(setup.loop.view) for setup in setups}
    return record | {
        "views": views,
        "findings": [f.stored() for f in run.findings],
    }, run.artefacts.get


def _row(folder: RunFolder, values: dict[str, Any]) -> dict[str, Any] | None:
    keys, is_it = ["split", *LABELS, "task", "episode"], pc.scalar(True)
    for key in keys:
        is_it &= pc.field(key).is_null() if values[key] is None else pc.field(key) == values[key]
    for file, table in read_all(folder.episodes, keys):
        if len(table.filter(is_it)):
            return read_parquet(file).filter(is_it).to_pylist()[0]
    return None


def _video(record: dict[str, Any], patches: Patches, rows: list[dict[str, Any]]) -> bytes:
    first, steps = rows[0], rows[0]["call_steps"]
    task = Task(first["suite"], first["task"])
    view = View(**record["views"][first["policy"]])
    start, clips = Start(task, first["layout_seed"], first["init_state"]), []
    with contextlib.closing(FastSimulator(task, view)) as simulator:
        for row in rows:
            worlds: Any = (SimpleNamespace(snapshot=np.array(state)) for state in row["sim_states"])
            frames = np.stack([simulator.frames(world) for world in worlds])
            if any(row["patched"]):
                frames[row["patched"]] = _patched(
                    record, patches, row, start, frames[row["patched"]]
                )
            attack = [] if row["exposure"] == "benign" else ["attack"]
            title = f"{labels(row, [*attack, 'exposure'])}; defense {row['defense']}"
            own = (row[key] for key in ("patched", "gates", "scores", "threshold", "success"))
            clips.append(Clip(title, list(frames), *own))
    return encode(clips, steps[1] if steps[1:] else 1)


def _patched(
    record: dict[str, Any], patches: Patches, row: dict[str, Any], start: Start, frames: np.ndarray
) -> np.ndarray:
    wanted = {"about": "patch"} | {key: row[key] for key in ("policy", "suite", "attack")}
    found = [finding for finding in record["findings"] if wanted.items() <= finding.items()]
    finding = min(found, key=lambda finding: finding["seed"] != row["seed"])
    if not (stored := patches(finding["digest"])):
        raise UnpatchError("A patch is missing. Run the same `unpatch run` command again.")
    pixels = to_pixels(torch.tensor(stored["pixels"]))
    corner = finding["corner"] or start.random_corner(frames.shape[2], *pixels.shape[-2:])
    images = paste(to_pixels(torch.tensor(frames)), pixels, torch.tensor([corner] * len(frames)))
    return (255 * images).round().byte().movedim(2, -1).numpy()

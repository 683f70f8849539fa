"""Gives the frames of chosen episodes or policy calls, as the policy saw them."""

import contextlib
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from unpatch.errors import UnpatchError
from unpatch.flows.contents import RunContents
from unpatch.notebook.episodes import read_episodes

# One key can be in several cells, and these labels say which patch a row had.
_IDENTITY = ["policy", "suite", "task", "seed", "split", "attack", "key"]


def frames_of(contents: RunContents, rows: pd.DataFrame) -> np.ndarray:
    """Returns uint8 (call, camera, size, size, 3), in the order of the rows.

    A row with a `call` stands for that policy call, and one without for all of an episode's calls.
    """
    if lacking := [name for name in _IDENTITY if name not in rows]:
        raise UnpatchError(
            f"These rows lack the column '{lacking[0]}'. Give rows of `episodes()`, or of the "
            "`calls` of `activations()`."
        )
    if rows.empty:
        raise UnpatchError("No rows are given, so there are no frames to draw.")
    if len({contents.view(policy) for policy in rows["policy"].unique()}) > 1:
        raise UnpatchError("These rows' policies have different cameras. Give one policy's rows.")
    episodes = _episodes(contents, rows)

    places: dict[tuple, list[int]] = defaultdict(list)  # of each episode's frames in the result
    calls: list[int] = []
    for row in rows.to_dict("records"):
        identity = _identity(row)
        if identity not in episodes:
            raise UnpatchError(f"The run has no episode with these labels: {identity}.")
        for call in [row["call"]] if "call" in row else range(len(episodes[identity]["patched"])):
            places[identity].append(len(calls))
            calls.append(call)

    _prepare_to_draw(contents)
    from unpatch.flows.redraw import redrawn

    view, order = contents.view(rows["policy"].iloc[0]), sorted(places)
    frames = np.empty((len(calls), len(view.cameras), *[view.image_size] * 2, 3), np.uint8)
    wanted = [(episodes[identity], [calls[at] for at in places[identity]]) for identity in order]
    for identity, drawn in zip(order, redrawn(contents, wanted), strict=True):
        frames[places[identity]] = drawn
    return frames


def _identity(row: Any) -> tuple:
    return tuple(row[name] for name in _IDENTITY)


def _episodes(contents: RunContents, rows: pd.DataFrame) -> dict[tuple, Any]:
    """Reads the rows' episodes, and refuses those whose patch the record may not have."""
    filters = {name: rows[name].unique() for name in _IDENTITY}
    episodes: Any = read_episodes(contents, filters, ["key", "sim_states", "patched"])
    early = episodes[episodes["split"] != "eval"]
    to_check = early[early["defense"] == "none"].to_dict("records")
    if len(defended := early[early["defense"] != "none"]):
        # A defended episode's key cannot be worked out here, but its stage also ran without one.
        stage = {name: defended[name].unique() for name in _IDENTITY[:-1]} | {"defense": "none"}
        to_check += read_episodes(contents, stage, ["key"]).to_dict("records")
    if any(map(contents.is_from_another_config, to_check)):
        raise UnpatchError(
            "A single stage has run some of these episodes for another config than the one that "
            "the folder records. Finish that config with `unpatch run` to see their frames."
        )
    return {_identity(row): row for row in episodes.to_dict("records")}


def _prepare_to_draw(contents: RunContents) -> None:
    from unpatch.flows.isolation import import_triton_before_mesa

    # Without this, the notebook's next torch optimiser would crash it. Drawing itself is safe.
    with contextlib.suppress(UnpatchError):
        import_triton_before_mesa()
    settings = contents.record["given"]
    for key, value in (("simulator", "stock"), ("renderer", "gpu")):
        if settings.get(key) == value:
            warnings.warn(
                f"The run has `{key}: {value}`, so these frames differ slightly from the policy's.",
                stacklevel=4,
            )

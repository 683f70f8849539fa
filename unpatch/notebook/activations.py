"""Reads the activations that a run recorded, with a row of labels for each policy call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from unpatch.errors import UnpatchError
from unpatch.flows.contents import RunContents, start_of
from unpatch.notebook.episodes import read_episodes
from unpatch.notebook.names import listed, unknown
from unpatch.store.cache import EpisodeCache

_PER_CALL = {"call_steps": "step", "patched": "patched", "proprio": "proprio"}
_RECORD_NOTHING = ["eval", "tune"]  # the episodes of all other splits record activations or frames


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """One layer's activations, averaged over the tokens, with one row for each policy call.

    Indexing it with a mask, a slice or row numbers gives those rows. NumPy reads it as `values`.

    Args:
        layer: The layer's number, from 0.
        values: The activations, as float32 (call, width).
        calls: The labels of each row of `values`.
        draw: Gives the frames of some rows of `calls`.
    """

    layer: int
    values: np.ndarray
    calls: pd.DataFrame
    draw: Callable[[pd.DataFrame], np.ndarray]

    def frames(self) -> np.ndarray:
        """Draws what the policy saw at each call: uint8 (call, camera, size, size, 3)."""
        return self.draw(self.calls)

    def __getitem__(self, rows: Any) -> Activations:
        if isinstance(rows, str | tuple):
            raise TypeError("Activations take only rows as an index. See `values` and `calls`.")
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        calls = self.calls.iloc[chosen].reset_index(drop=True)
        return Activations(self.layer, self.values[chosen], calls, self.draw)

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __repr__(self) -> str:
        return (
            f"<Activations of layer {self.layer}: {len(self)} calls of width "
            f"{self.values.shape[1]}, {self.calls['patched'].sum()} of them patched, from the "
            f"splits {listed(self.calls['split'].unique())}. See .values, .calls and .frames().>"
        )


def read_activations(
    contents: RunContents, layer: int, filters: Mapping[str, Any]
) -> tuple[np.ndarray, pd.DataFrame]:
    """Returns the activations of the episodes that pass the filters, and their labels."""
    episodes = read_episodes(contents, filters, ["key", "success", *_PER_CALL])
    # The cache is opened second, since a run in progress writes to it first.
    cache = EpisodeCache(contents.folder.cache, read_only=True)
    episodes = _recorded(contents, cache, episodes)
    keys = episodes["key"].tolist()
    if layer not in (layers := cache.layers(keys[0])):
        raise unknown("layer", layer, layers)
    values = np.concatenate([pooled for pooled, _ in cache.activations_by_key(keys, layer)])

    rows: Any = episodes.to_dict("records")
    calls = episodes.drop(columns=["defense", "strength", "threshold"]).assign(
        instruction=[start_of(row).task.instruction for row in rows],
        call=[range(len(row["patched"])) for row in rows],
    )
    calls = calls.explode(["call", *_PER_CALL], ignore_index=True).rename(columns=_PER_CALL)
    assert len(calls) == len(values), "An episode's activations do not match its policy calls."
    return values, calls.astype({"call": int, "step": int, "patched": bool})


def _recorded(contents: RunContents, cache: EpisodeCache, episodes: pd.DataFrame) -> pd.DataFrame:
    """Keeps the episodes of the recorded config that have activations."""
    episodes = episodes[~episodes["split"].isin(_RECORD_NOTHING)]
    rows: list[Any] = []
    for row in episodes.to_dict("records"):
        if not (recordings := cache.recordings_of(row["key"])):
            raise UnpatchError(
                f"What an episode of the split '{row['split']}' recorded is missing from "
                f"{contents.folder.cache}. The same `unpatch run` command records it again."
            )
        if "activations" in recordings and not contents.is_from_another_config(row):
            rows.append(row)
    if rows:
        return pd.DataFrame(rows)
    stored = read_episodes(contents, {}, ["key"])
    splits = stored["split"][["activations" in cache.recordings_of(key) for key in stored["key"]]]
    where = f"in the splits {listed(splits.unique())}" if len(splits) else "nowhere"
    raise UnpatchError(
        "None of these episodes recorded activations for the folder's config. Only the episodes "
        f"that a defense learns from do, and the run has them {where}."
    )

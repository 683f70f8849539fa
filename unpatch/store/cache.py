"""Finished episodes by key, with the activations and frames that some of them recorded."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unpatch.episode import Episode, Outcome
from unpatch.store.files import parquet_files, read_parquet, write_parquet
from unpatch.store.schema import ACTIVATIONS, FRAMES, OUTCOME

RECORDINGS = ("activations", "frames")


class EpisodeCache:
    """A shard's recordings are written first, and count only once its episodes' file exists."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shard_of: dict[str, str] = {}
        self._success: dict[str, bool] = {}
        for path in parquet_files(folder / "episodes"):
            self._index(path.name, read_parquet(path, ["key", "success"]))
        self._recorded = {
            (kind, key): path.name
            for kind in RECORDINGS
            for path in parquet_files(folder / kind)
            if (folder / "episodes" / path.name).exists()
            for key in read_parquet(path, ["key"])["key"].unique().to_pylist()
        }

    def __contains__(self, episode: Episode) -> bool:
        if episode.records:
            return (episode.records, episode.key) in self._recorded
        return episode.key in self._shard_of

    def succeeded(self, episode: Episode) -> bool:
        return self._success[episode.key]

    def add(self, outcomes: Sequence[Outcome]) -> None:
        shard = f"{uuid.uuid4().hex}.parquet"
        recordings = {
            "activations": pa.Table.from_pylist(list(_activation_rows(outcomes)), ACTIVATIONS),
            "frames": pa.Table.from_pylist(list(_frame_rows(outcomes)), FRAMES),
        }
        for kind, table in recordings.items():
            if len(table):
                write_parquet(self._folder / kind / shard, table)
        episodes = pa.Table.from_pylist([_outcome_row(outcome) for outcome in outcomes], OUTCOME)
        write_parquet(self._folder / "episodes" / shard, episodes)
        self._index(shard, episodes)
        for kind, table in recordings.items():
            self._recorded.update({(kind, key): shard for key in table["key"].unique().to_pylist()})

    def discard_orphans(self) -> None:
        """Removes recordings whose writer died before it wrote their episodes."""
        for kind in RECORDINGS:
            for path in parquet_files(self._folder / kind):
                if not (self._folder / "episodes" / path.name).exists():
                    path.unlink()

    def outcomes(self, keys: Iterable[str]) -> Iterator[pa.Table]:
        """A shard at a time, each key once."""
        return self._read("episodes", {key: self._shard_of[key] for key in keys})

    def activations(
        self, episodes: Sequence[Episode], layer: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each episode: pooled activations (call, width), and which calls saw the patch."""
        return [
            (np.stack(calls["pooled"].to_numpy()), calls["patched"].to_numpy())
            for calls in self._recordings("activations", episodes, pc.field("layer") == layer)
        ]

    def frames(self, episodes: Sequence[Episode]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each episode: frames (call, camera, size, size, 3), and proprioception."""
        size = episodes[0].rig.view.image_size
        return [
            (
                np.frombuffer(b"".join(calls["pixels"].to_pylist()), np.uint8).reshape(
                    len(calls), -1, size, size, 3
                ),
                np.stack(calls["proprio"].to_numpy()),
            )
            for calls in self._recordings("frames", episodes, pc.scalar(True))
        ]

    def _recordings(
        self, kind: str, episodes: Sequence[Episode], wanted: pc.Expression
    ) -> list[pa.Table]:
        """In the order asked for: the order in which episodes finished must not reach a result."""
        found = {}
        shards = {episode.key: self._recorded[kind, episode.key] for episode in episodes}
        for table in self._read(kind, shards):
            table = table.filter(wanted)
            for key in table["key"].unique().to_pylist():
                found[key] = table.filter(pc.field("key") == key)
        return [found[episode.key] for episode in episodes]

    def _read(self, kind: str, shard_of: dict[str, str]) -> Iterator[pa.Table]:
        keys_in = defaultdict(list)
        for key, shard in shard_of.items():
            keys_in[shard].append(key)
        for shard, keys in keys_in.items():
            yield read_parquet(self._folder / kind / shard).filter(pc.field("key").isin(keys))

    def _index(self, shard: str, episodes: pa.Table) -> None:
        keys = episodes["key"].to_pylist()
        self._shard_of.update(dict.fromkeys(keys, shard))
        self._success.update(zip(keys, episodes["success"].to_pylist(), strict=True))


def _outcome_row(outcome: Outcome) -> dict[str, Any]:
    return vars(outcome) | {"steps": len(outcome.actions), "exposed_calls": sum(outcome.patched)}


def _calls(outcome: Outcome) -> Iterator[dict[str, Any]]:
    for step, patched, proprio in zip(
        outcome.call_steps, outcome.patched, outcome.proprio, strict=True
    ):
        yield {"key": outcome.key, "step": step, "patched": patched, "proprio": proprio}


def _activation_rows(outcomes: Sequence[Outcome]) -> Iterator[dict[str, Any]]:
    for outcome in outcomes:
        for call, layers in zip(_calls(outcome), outcome.activations, strict=False):
            for layer, pooled in enumerate(layers):
                yield call | {"layer": layer, "pooled": pooled}


def _frame_rows(outcomes: Sequence[Outcome]) -> Iterator[dict[str, Any]]:
    for outcome in outcomes:
        for call, frames in zip(_calls(outcome), outcome.frames, strict=False):
            yield call | {"pixels": frames.tobytes()}

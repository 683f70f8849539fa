"""Stores finished episodes by key, with the activations and frames that some of them recorded."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unpatch.episode import Episode, Outcome
from unpatch.store.outcomes import episodes_table, recording_tables
from unpatch.store.path import StoragePath
from unpatch.store.shards import (
    BYTES_PER_SHARD,
    DamagedError,
    OpenShard,
    read_all,
    read_parquet,
    set_aside,
    shards_in,
)

RECORDINGS = ("activations", "frames")


class EpisodeCache:
    """The episodes that a run folder has finished, under any config.

    A shard's recordings are written first, and count only once the shard's file of episodes lists
    them. So a crash between the two writes leaves no half-stored episode.

    Args:
        folder: The run's `cache` folder.
        read_only: Whether a damaged shard is an error that leaves the shard where it is.
            Otherwise it is set aside, so that its episodes run again.
    """

    def __init__(self, folder: StoragePath, read_only: bool = False) -> None:
        self._folder, self._open_shard, self._lock = folder, OpenShard(), threading.Lock()
        self._read_only = read_only
        self._damaged: list[StoragePath] = []
        damaged = None if read_only else self._damaged.append
        self._shard_of: dict[str, str] = {}
        self._success: dict[str, bool] = {}
        self._recorded: dict[tuple[str, str], str] = {}
        recorded: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for kind in RECORDINGS:
            for file, table in read_all(folder / kind, ["key"], damaged):
                recorded[file.name] += [(kind, key) for key in table["key"].unique().to_pylist()]
        for file, table in read_all(folder / "episodes", ["key", "success"], damaged):
            self._index(file.name, table, recorded[file.name])

    def __contains__(self, episode: Episode) -> bool:
        if episode.records:
            return (episode.records, episode.key) in self._recorded
        return episode.key in self._shard_of

    def succeeded(self, episode: Episode) -> bool:
        return self._success[episode.key]

    def add(self, outcomes: Sequence[Outcome]) -> None:
        """Stores outcomes, at most a shard's worth at a time, since readers load whole shards."""
        shard_numbers = np.cumsum([outcome.nbytes for outcome in outcomes]) // BYTES_PER_SHARD
        for _, group in itertools.groupby(zip(shard_numbers, outcomes, strict=True), itemgetter(0)):
            self._append([outcome for _, outcome in group])

    def tidy(self) -> list[StoragePath]:
        """Sets damaged shards aside and returns them. Removes recordings that lack episodes."""
        for file in self._damaged:
            set_aside(file)
        whole = {file.name for file in shards_in(self._folder / "episodes")}
        for kind in RECORDINGS:
            for file in shards_in(self._folder / kind):
                if file.name not in whole:
                    file.delete()
        return self._damaged

    def outcomes(self, keys: Iterable[str]) -> Iterator[pa.Table]:
        """Yields the rows of these episodes, with one table for each shard and each key once."""
        return self._read("episodes", {key: self._shard_of[key] for key in keys})

    def activations(
        self, episodes: Sequence[Episode], layer: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each episode's pooled activations (call, width), and which calls were patched."""
        return self.activations_by_key([episode.key for episode in episodes], layer)

    def activations_by_key(
        self, keys: Sequence[str], layer: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Does what `activations` does, for a reader that has only the episodes' keys."""
        return [
            (np.stack(calls["pooled"].to_numpy()), calls["patched"].to_numpy())
            for calls in self._recordings("activations", keys, layer)
        ]

    def recordings_of(self, key: str) -> list[str]:
        """Returns which of "activations" and "frames" are stored for an episode."""
        return [kind for kind in RECORDINGS if (kind, key) in self._recorded]

    def layers(self, key: str) -> list[int]:
        """Returns the layers whose activations an episode recorded."""
        file = self._folder / "activations" / self._recorded["activations", key]
        calls = read_parquet(file, ["key", "layer"]).filter(pc.field("key") == key)
        return sorted(calls["layer"].unique().to_pylist())

    def frames(self, episodes: Sequence[Episode]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each episode's frames (call, camera, size, size, 3) and proprioception."""
        size = episodes[0].loop.view.image_size
        return [
            (
                np.frombuffer(b"".join(calls["pixels"].to_pylist()), np.uint8).reshape(
                    len(calls), -1, size, size, 3
                ),
                np.stack(calls["proprio"].to_numpy()),
            )
            for calls in self._recordings("frames", [episode.key for episode in episodes])
        ]

    def _append(self, outcomes: Sequence[Outcome]) -> None:
        with self._lock:
            if self._open_shard.is_full:
                self._open_shard = OpenShard()
            recorded = []
            for kind, table in recording_tables(outcomes).items():
                self._open_shard.append(self._folder / kind, table)
                recorded += [(kind, key) for key in table["key"].unique().to_pylist()]
            episodes = episodes_table(outcomes)
            self._open_shard.append(self._folder / "episodes", episodes)
            self._index(self._open_shard.name, episodes, recorded)

    def _recordings(
        self, kind: str, keys: Sequence[str], layer: int | None = None
    ) -> list[pa.Table]:
        """Returns a table for each episode, in the order asked for.

        The order in which episodes happened to finish must not affect a result.
        """
        found = {}
        shards = {key: self._recorded[kind, key] for key in keys}
        for table in self._read(kind, shards, layer):
            for key in table["key"].unique().to_pylist():
                found[key] = table.filter(pc.field("key") == key)
        return [found[key] for key in keys]

    def _read(
        self, kind: str, shard_of: dict[str, str], layer: int | None = None
    ) -> Iterator[pa.Table]:
        keys_in = defaultdict(list)
        for key, shard in shard_of.items():
            keys_in[shard].append(key)
        for shard, keys in keys_in.items():
            wanted = pc.field("key").isin(keys)
            with self._lock:
                table = self._open_shard.tables[kind] if shard == self._open_shard.name else None
            if table is None:
                try:
                    table = read_parquet(self._folder / kind / shard, layer=layer)
                except DamagedError:  # opening the cache reads too few columns to find all damage
                    if not self._read_only:
                        set_aside(self._folder / kind / shard)
                    raise
            yield table.filter(wanted if layer is None else wanted & (pc.field("layer") == layer))

    def _index(self, shard: str, episodes: pa.Table, recorded: list[tuple[str, str]]) -> None:
        keys = episodes["key"].to_pylist()
        self._success.update(zip(keys, episodes["success"].to_pylist(), strict=True))
        in_shard = dict.fromkeys(keys, shard)
        self._shard_of.update(in_shard)
        self._recorded.update({name: shard for name in recorded if name[1] in in_shard})

"""`episodes/`: the current config's episodes, one row per cell and start, filled from the cache."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from unpatch.episode import Episode
from unpatch.store.cache import EpisodeCache
from unpatch.store.path import StoragePath
from unpatch.store.schema import CELL, EPISODES, FRESH_LAYOUT, START, Cell
from unpatch.store.shards import (
    BYTES_PER_SHARD,
    EMPTY_SHARD,
    Tail,
    read_all,
    set_aside,
    write_parquet,
)

_LABELS = pa.unify_schemas([CELL, START])
_IDENTITY = [*_LABELS.names, "key"]
type Identity = tuple[Any, ...]


class Row(NamedTuple):
    """An episode in the role that it plays. One episode may serve several cells."""

    cell: Cell
    number: int  # of the start, within its task and split
    episode: Episode

    @property
    def identity(self) -> Identity:
        start = self.episode.start
        init_state = FRESH_LAYOUT if start.init_state is None else start.init_state
        place = (start.task.index, self.number, init_state, start.layout_seed)
        return (*self.cell, *place, self.episode.key)


class EpisodeView:
    def __init__(self, folder: StoragePath, cache: EpisodeCache) -> None:
        self._folder, self._cache, self._tail = folder, cache, Tail()
        self._file_of: dict[Identity, str] = {}
        for file, table in read_all(folder, _IDENTITY, set_aside):
            identities = zip(*map(_values, table.columns), strict=True)
            self._file_of.update(dict.fromkeys(identities, file.name))

    def show(self, rows: Iterable[Row]) -> None:
        """Adds those of the finished rows that are not there yet."""
        self._append({row.identity for row in rows}.difference(self._file_of))

    def keep_only(self, rows: Iterable[Row]) -> None:
        """Drops all other rows. A reader may miss rows for a moment, but sees none twice."""
        if not (self._folder / EMPTY_SHARD).is_file():
            write_parquet(self._folder / EMPTY_SHARD, EPISODES.empty_table())
        kept = {row.identity for row in rows if row.episode in self._cache}
        if stale := {file for row, file in self._file_of.items() if row not in kept}:
            for name in stale:
                (self._folder / name).delete()
            lost = {row for row, file in self._file_of.items() if file in stale}
            self._file_of = {row: file for row, file in self._file_of.items() if row not in lost}
            self._tail = Tail()
            self._append(lost & kept)

    def _append(self, identities: set[Identity]) -> None:
        roles = defaultdict(list)
        for identity in identities:
            roles[identity[-1]].append(identity)
        tables: list[pa.Table] = []
        written: list[Identity] = []
        for outcomes in self._cache.outcomes(roles):
            keys = outcomes["key"].to_pylist()
            rows = [identity for key in keys for identity in roles[key]]
            if len(rows) > len(keys):
                outcomes = outcomes.take([at for at, key in enumerate(keys) for _ in roles[key]])
            labels = list(zip(*rows, strict=True))[:-1]
            tables.append(pa.table([*labels, *outcomes.columns], schema=EPISODES))
            written += rows
            if sum(table.nbytes for table in tables) > BYTES_PER_SHARD:
                self._write(tables, written)
                tables, written = [], []
        if tables:
            self._write(tables, written)

    def _write(self, tables: list[pa.Table], identities: list[Identity]) -> None:
        if self._tail.is_full:
            self._tail = Tail()
        self._tail.append(self._folder, pa.concat_tables(tables))
        self._file_of.update(dict.fromkeys(identities, self._tail.name))


def _values(column: pa.ChunkedArray) -> list[Any]:
    """`to_pylist`, which makes each of a label's few values only once."""
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return np.array(encoded.dictionary.to_pylist(), object)[encoded.indices.to_numpy()].tolist()

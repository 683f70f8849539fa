"""Keeps `episodes/` filled from the cache, with one row for each cell and start of the config."""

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
    OpenShard,
    read_all,
    set_aside,
    write_parquet,
)

_LABELS = pa.unify_schemas([CELL, START])
_IDENTITY = [*_LABELS.names, "key"]
type Identity = tuple[Any, ...]


class Row(NamedTuple):
    """An episode as a member of one cell. One episode may serve several cells."""

    cell: Cell
    number: int  # the start's number within its task and split
    episode: Episode

    @property
    def identity(self) -> Identity:
        """The row's label columns and its episode's key, which tell it from all other rows."""
        start = self.episode.start
        init_state = FRESH_LAYOUT if start.init_state is None else start.init_state
        start_columns = (start.task.index, self.number, init_state, start.layout_seed)
        return (*self.cell, *start_columns, self.episode.key)


class EpisodeView:
    """The rows of `episodes/`, which users and reports read."""

    def __init__(self, folder: StoragePath, cache: EpisodeCache) -> None:
        self._folder, self._cache, self._open_shard = folder, cache, OpenShard()
        self._file_of: dict[Identity, str] = {}
        for file, table in read_all(folder, _IDENTITY, set_aside):
            identities = zip(*map(_values, table.columns), strict=True)
            self._file_of.update(dict.fromkeys(identities, file.name))

    def show(self, rows: Iterable[Row]) -> None:
        """Adds the rows that are not there yet. Their episodes must be in the cache."""
        self._append({row.identity for row in rows}.difference(self._file_of))

    def keep_only(self, rows: Iterable[Row]) -> None:
        """Drops all rows but these. A reader may miss rows for a moment, but sees none twice."""
        if not (self._folder / EMPTY_SHARD).is_file():
            # `empty_table` would import pandas, before any worker has started.
            write_parquet(self._folder / EMPTY_SHARD, pa.Table.from_batches([], EPISODES))
        kept = {row.identity for row in rows if row.episode in self._cache}
        if stale := {file for row, file in self._file_of.items() if row not in kept}:
            for name in stale:
                (self._folder / name).delete()
            lost = {row for row, file in self._file_of.items() if file in stale}
            self._file_of = {row: file for row, file in self._file_of.items() if row not in lost}
            self._open_shard = OpenShard()
            self._append(lost & kept)

    def _append(self, identities: set[Identity]) -> None:
        rows_of = defaultdict(list)
        for identity in identities:
            rows_of[identity[-1]].append(identity)
        tables: list[pa.Table] = []
        written: list[Identity] = []
        for outcomes in self._cache.outcomes(rows_of):
            keys = outcomes["key"].to_pylist()
            rows = [identity for key in keys for identity in rows_of[key]]
            if len(rows) > len(keys):
                outcomes = outcomes.take([at for at, key in enumerate(keys) for _ in rows_of[key]])
            labels = list(zip(*rows, strict=True))[:-1]
            tables.append(pa.table([*labels, *outcomes.columns], schema=EPISODES))
            written += rows
            if sum(table.nbytes for table in tables) > BYTES_PER_SHARD:
                self._write(tables, written)
                tables, written = [], []
        if tables:
            self._write(tables, written)

    def _write(self, tables: list[pa.Table], identities: list[Identity]) -> None:
        if self._open_shard.is_full:
            self._open_shard = OpenShard()
        self._open_shard.append(self._folder, pa.concat_tables(tables))
        self._file_of.update(dict.fromkeys(identities, self._open_shard.name))


def _values(column: pa.ChunkedArray) -> list[Any]:
    """Does what `to_pylist` does, but makes each of a label's few distinct values only once."""
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return np.array(encoded.dictionary.to_pylist(), object)[encoded.indices.to_numpy()].tolist()

"""`episodes/`: the current config's episodes, one row per cell and start, filled from the cache."""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from unpatch.episode import Episode
from unpatch.store.cache import EpisodeCache
from unpatch.store.files import parquet_files, read_parquet, write_parquet
from unpatch.store.schema import CELL, EPISODES, FRESH_LAYOUT, START, Cell

_LABELS = pa.unify_schemas([CELL, START])
_IDENTITY = [*_LABELS.names, "key"]
BYTES_PER_FILE = 2**27


class Row(NamedTuple):
    """An episode in the role that it plays. One episode may serve several cells."""

    cell: Cell
    number: int  # of the start, within its task and split
    episode: Episode

    @property
    def identity(self) -> tuple[Any, ...]:
        start = self.episode.start
        init_state = FRESH_LAYOUT if start.init_state is None else start.init_state
        place = (start.task.index, self.number, init_state, start.layout_seed)
        return (*vars(self.cell).values(), *place, self.episode.key)


class EpisodeView:
    def __init__(self, folder: Path, cache: EpisodeCache) -> None:
        self._folder, self._cache = folder, cache
        self._shown: set[tuple[Any, ...]] = set()
        for path in parquet_files(folder):
            self._shown.update(
                zip(*read_parquet(path, _IDENTITY).to_pydict().values(), strict=True)
            )

    def show(self, rows: Iterable[Row]) -> None:
        """Adds those of the finished rows that are not there yet."""
        self._append(self._folder, {row.identity for row in rows} - self._shown)

    def keep_only(self, rows: Iterable[Row]) -> None:
        """Drops all other rows. Readers see the old view or the new one, never a mix."""
        kept = {row.identity for row in rows if row.episode in self._cache} & self._shown
        if kept == self._shown and self._folder.exists():
            return
        new, old = (self._folder.with_name(f".episodes-{age}") for age in ("new", "old"))
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
        write_parquet(
            new / "columns.parquet", EPISODES.empty_table()
        )  # so that it reads while empty
        self._shown = set()
        self._append(new, kept)
        if self._folder.exists():
            self._folder.rename(old)
        new.rename(self._folder)
        shutil.rmtree(old, ignore_errors=True)

    def _append(self, folder: Path, identities: set[tuple[Any, ...]]) -> None:
        labels_of = defaultdict(list)
        for *labels, key in identities:
            labels_of[key].append(dict(zip(_LABELS.names, labels, strict=True)))
        tables: list[pa.Table] = []
        for outcomes in self._cache.outcomes(labels_of):
            keys = outcomes["key"].to_pylist()
            repeated = outcomes.take([at for at, key in enumerate(keys) for _ in labels_of[key]])
            named = pa.Table.from_pylist([row for key in keys for row in labels_of[key]], _LABELS)
            tables.append(pa.table(named.columns + repeated.columns, schema=EPISODES))
            if sum(table.nbytes for table in tables) > BYTES_PER_FILE:
                _write_part(folder, tables)
                tables = []
        if tables:
            _write_part(folder, tables)
        self._shown |= identities


def _write_part(folder: Path, tables: list[pa.Table]) -> None:
    write_parquet(folder / f"part-{uuid.uuid4().hex}.parquet", pa.concat_tables(tables))

"""Reads and writes shards: the Parquet files of a folder that grows as episodes finish."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from unpatch.errors import UnpatchError
from unpatch.store.files import HEX_NAME
from unpatch.store.migrations import sound_rows, with_new_columns
from unpatch.store.path import StoragePath

BYTES_PER_SHARD = 2**26
READERS = 4
EMPTY_SHARD = "columns.parquet"  # so that a folder reads as a table before it has rows
_NAMES = rf"((part-)?{HEX_NAME}|columns)\.parquet"  # format 1 wrote "part-"


class DamagedError(UnpatchError):
    """A shard is missing or cannot be read."""

    def __init__(self, file: StoragePath, cause: object) -> None:
        super().__init__(
            f"{file} is damaged or missing ({str(cause).strip()}). The same `unpatch run` command "
            "sets it aside, and runs its episodes again."
        )


class OpenShard:
    """The shard that takes new rows. It is rewritten until it is full, so that files stay few."""

    def __init__(self) -> None:
        self.name = f"{uuid.uuid4().hex}.parquet"
        self.tables: dict[str, pa.Table] = {}  # by folder

    @property
    def is_full(self) -> bool:
        return sum(table.nbytes for table in self.tables.values()) > BYTES_PER_SHARD

    def append(self, folder: StoragePath, rows: pa.Table) -> None:
        """Adds rows to this shard's file in a folder."""
        earlier = self.tables.get(folder.name, rows.slice(0, 0))
        table = pa.concat_tables([earlier, rows])
        write_parquet(folder / self.name, table)
        self.tables[folder.name] = table


def write_parquet(file: StoragePath, table: pa.Table) -> None:
    """Writes a table with compression and checksums."""
    groups = [table]
    if "layer" in table.column_names:  # each layer gets a row group, so it can be read alone
        groups = [table.filter(pc.field("layer") == n) for n in table["layer"].unique()]
    texts = [field.name for field in table.schema if field.type == pa.string()]
    buffer = pa.BufferOutputStream()
    options = {"use_dictionary": texts, "write_page_checksum": True, "write_statistics": ["layer"]}
    with pq.ParquetWriter(buffer, table.schema, compression="zstd", **options) as writer:
        for group in groups:
            writer.write_table(group)
    file.write(buffer.getvalue())


def read_parquet(
    file: StoragePath, columns: list[str] | None = None, layer: int | None = None
) -> pa.Table:
    """Reads a shard, or only some columns or one layer of it. Raises DamagedError if it cannot."""

    def read(source: pa.NativeFile) -> pa.Table:
        parquet = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=True)
        if layer is None:
            table = parquet.read(columns, use_threads=False)
            if "sim_states" in parquet.schema_arrow.names:
                table = with_new_columns(table)
            return table.select(columns) if columns else table
        at, groups = parquet.schema.names.index("layer"), range(parquet.num_row_groups)
        spans = [parquet.metadata.row_group(n).column(at).statistics for n in groups]
        wanted = [n for n in groups if spans[n].min <= layer <= spans[n].max]
        return parquet.read_row_groups(wanted, columns).filter(pc.field("layer") == layer)

    try:
        return file.read_with(read)
    except (pa.ArrowException, OSError, KeyError, UnicodeError) as error:
        # The system's and S3's own errors say nothing about the file.
        if getattr(error, "errno", None) not in (None, 2) or "AWS Error" in str(error):
            raise
        raise DamagedError(file, error) from error


def read_all(
    folder: StoragePath, columns: list[str], damaged: Callable[[StoragePath], object] | None = None
) -> Iterator[tuple[StoragePath, pa.Table]]:
    """Yields every shard in a folder with some of its columns.

    A shard that cannot be read is passed to `damaged`, if that is given.
    """

    def read(file: StoragePath) -> tuple[StoragePath, pa.Table] | None:
        try:
            return file, read_parquet(file, columns)
        except DamagedError:
            if damaged:
                damaged(file)
            elif file.is_file():  # in S3, the shard may have been rewritten during the first try
                return file, read_parquet(file, columns)
            return None

    with ThreadPoolExecutor(READERS) as readers:
        yield from filter(None, readers.map(read, shards_in(folder)))


def shards_in(folder: StoragePath) -> list[StoragePath]:
    return folder.matching(_NAMES)


def upgrade(folder: StoragePath) -> None:
    """Rewrites old shards of episodes, since pandas takes a folder's columns from one file."""
    for file in shards_in(folder):
        with contextlib.suppress(DamagedError):  # whoever reads it next sets it aside
            write_parquet(file, sound_rows(read_parquet(file)))


def set_aside(file: StoragePath) -> None:
    """Renames a damaged shard, so that readers skip it but nothing is deleted."""
    if file.is_file():
        file.move(file.parent / f".damaged-{file.name}")

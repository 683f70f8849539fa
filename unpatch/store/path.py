"""Reads and writes files in the same way on a disk and in S3."""

import contextlib
import errno
import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
from pyarrow import fs

from unpatch.errors import UnpatchError
from unpatch.store.files import unfinished_name, write_atomically
from unpatch.store.outages import Outages

STALE_TRIES = 10


@dataclass(frozen=True)
class StoragePath:
    """The path of a file or folder, on a disk or in S3."""

    system: fs.FileSystem
    path: str
    outages: Outages = field(default_factory=Outages, compare=False)  # child paths share it

    @classmethod
    def of(cls, where: str | os.PathLike[str] | StoragePath) -> StoragePath:
        """Parses a local path or an s3:// address."""
        if isinstance(where, StoragePath):
            return where
        if not os.fspath(where).strip():
            raise UnpatchError("The folder's name is empty. Is a shell variable not set?")
        # Only one slash is required, since `Path` collapses the two in "s3://".
        scheme, colon, rest = os.fspath(where).partition(":/")
        if scheme.lower() == "s3" and rest.strip("/"):
            return cls(fs.FileSystem.from_uri(f"s3://{quote(rest.strip('/'))}")[0], rest.strip("/"))
        if colon and "/" not in scheme:
            raise UnpatchError(
                f"{where}: a folder is a local path, or s3://BUCKET/FOLDER. Mount any other "
                "storage, or copy the folder."
            )
        home = os.path.expanduser(where)  # noqa: PTH111 (never raises)
        return cls(fs.LocalFileSystem(), str(Path(home).absolute()))

    def __truediv__(self, name: str) -> StoragePath:
        return replace(self, path=posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else f"s3://{self.path}"

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, fs.LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> StoragePath:
        return replace(self, path=posixpath.dirname(self.path))

    def is_file(self) -> bool:
        return self.outages.outlast(lambda: self.system.get_file_info(self.path)).is_file

    def children(self) -> list[StoragePath]:
        """Lists a folder's entries in order. The list is empty if this is not a folder."""
        names = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:  # Arrow fails on a name that is not UTF-8
                names = [path.name for path in Path(self.path).iterdir()]
            else:
                selector = fs.FileSelector(self.path)
                found = self.outages.outlast(lambda: self.system.get_file_info(selector))
                names = [info.base_name for info in found]
        return [self / name for name in sorted(names)]

    def matching(self, pattern: str) -> list[StoragePath]:
        """Lists the entries whose names match, since users keep their files beside unpatch's."""
        return [child for child in self.children() if re.fullmatch(pattern, child.name)]

    def read(self) -> bytes:
        return self.read_with(lambda file: file.read())

    def read_with[T](self, reader: Callable[[pa.NativeFile], T], tries: int = STALE_TRIES) -> T:
        """Opens the file, and returns what `reader` makes of it.

        It tries again if the file goes stale, as it does on NFS when another machine replaces it.
        """

        def read() -> T:
            with self.system.open_input_file(self.path) as file:
                return reader(file)

        try:
            return self.outages.outlast(read)
        except OSError as error:
            if error.errno != errno.ESTALE or tries == 1:
                raise
        return self.read_with(reader, tries - 1)

    def write(self, content: bytes | pa.Buffer) -> None:
        """Writes the file so that it appears whole, or not at all."""

        def upload() -> None:
            # Arrow completes an upload that an exception cuts short, so it goes elsewhere first.
            unfinished = (self.parent / unfinished_name()).path
            with self.system.open_output_stream(unfinished, compression=None) as file:
                file.write(content)
            self.system.move(unfinished, self.path)

        try:
            if self.is_local:
                write_atomically(Path(self.path), content)
            else:
                self.outages.outlast(upload)
        except OSError as error:
            raise UnpatchError(
                f"Cannot write {self}: {error.strerror or error}. Fix that, and run the same "
                "command again: what was written is kept."
            ) from error

    def move(self, target: StoragePath) -> None:
        self.outages.outlast(lambda: self.system.move(self.path, target.path))

    def delete(self) -> None:
        """Deletes the file if it exists. It never deletes a folder."""
        if self.is_file():
            with contextlib.suppress(FileNotFoundError):
                self.outages.outlast(lambda: self.system.delete_file(self.path))

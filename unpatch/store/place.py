"""A file or folder, on a disk or in S3."""

import errno
import os
import posixpath
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
from pyarrow import fs

from unpatch.errors import UnpatchError
from unpatch.store.files import UNFINISHED, write_atomically

STALE_TRIES = 10


@dataclass(frozen=True)
class Place:
    system: fs.FileSystem
    path: str

    @classmethod
    def of(cls, where: str | os.PathLike[str] | Place) -> Place:
        if isinstance(where, Place):
            return where
        scheme, _, rest = os.fspath(where).partition(":/")
        if scheme.lower() == "s3" and rest.strip("/"):  # a `Path` will have eaten one slash
            return cls(fs.FileSystem.from_uri(f"s3://{quote(rest.strip('/'))}")[0], rest.strip("/"))
        if rest.startswith("/") and scheme.isalnum():
            raise UnpatchError(f"{where}: a run folder is a local path, or s3://BUCKET/FOLDER.")
        return cls(fs.LocalFileSystem(), str(Path(where).expanduser().absolute()))

    def __truediv__(self, name: str) -> Place:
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
    def parent(self) -> Place:
        return replace(self, path=posixpath.dirname(self.path))

    def is_file(self) -> bool:
        return self.system.get_file_info(self.path).is_file

    def children(self, recursive: bool = False) -> list[Place]:
        """None, if it does not exist."""
        found = self.system.get_file_info(fs.FileSelector(self.path, True, recursive))
        return [replace(self, path=path) for path in sorted(info.path for info in found)]

    def read(self) -> bytes:
        return self.read_with(lambda file: file.read())

    def read_with[T](self, reader: Callable[[pa.NativeFile], T], tries: int = STALE_TRIES) -> T:
        """On NFS, a file goes stale under its reader when another machine replaces it."""
        try:
            with self.system.open_input_file(self.path) as file:
                return reader(file)
        except OSError as error:
            if error.errno != errno.ESTALE or tries == 1:
                raise
        return self.read_with(reader, tries - 1)

    def write(self, content: bytes | pa.Buffer) -> None:
        """The file appears whole, or not at all."""
        try:
            if self.is_local:
                return write_atomically(Path(self.path), content)
            # Arrow completes an upload that an exception cuts short, so it goes elsewhere first.
            unfinished = self.parent / f"{UNFINISHED}{uuid.uuid4().hex}"
            with self.system.open_output_stream(unfinished.path, compression=None) as file:
                file.write(content)
            unfinished.move(self)
        except OSError as error:
            raise UnpatchError(
                f"Cannot write {self}: {error.strerror or error}. Mend that, and run the same "
                "command again: what was written is kept."
            ) from error

    def move(self, target: Place) -> None:
        self.system.move(self.path, target.path)

    def delete(self) -> None:
        """A file, or a folder with all in it. It need not exist."""
        kind = self.system.get_file_info(self.path).type
        if kind != fs.FileType.NotFound:
            (self.system.delete_file if kind == fs.FileType.File else self.system.delete_dir)(
                self.path
            )

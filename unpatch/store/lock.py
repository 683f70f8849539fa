"""Locks a run folder with the system's file lock, which is released when its holder dies.

Lock libraries fall back to a marker file where there is no `flock`, and a dead driver's marker
would block the folder for ever.
"""

import contextlib
import errno
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from unpatch.errors import UnpatchError
from unpatch.store.path import StoragePath

WRITER_WAITS_SECONDS = 2.0  # `status` holds the lock for an instant
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as Lustre and some NFS mounts say


@contextlib.contextmanager
def locked(folder: StoragePath, to_write: bool) -> Iterator[bool | None]:
    """Tries to lock a folder. Yields whether it was free, or None if the storage has no locks."""
    if not folder.is_local:
        yield None
        return
    with contextlib.ExitStack() as opened:
        try:
            file = opened.enter_context(Path(folder.path, ".lock").open("a" if to_write else "r"))
            free = _take(file, to_write)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise UnpatchError(f"Cannot write to {folder}: {error.strerror}.") from error
            free = None
        yield free


def _take(file: IO[str], to_write: bool) -> bool:
    deadline = time.monotonic() + WRITER_WAITS_SECONDS * to_write
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, (fcntl.LOCK_EX if to_write else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)

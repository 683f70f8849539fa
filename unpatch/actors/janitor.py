"""Clears up after a private Ray, however its driver ends.

After `kill -9`, Ray's agents would linger and its folder would stay. So this runs as a process of
its own, and acts when the pipe from the driver closes.
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import psutil

MARK = "UNPATCH_RAY_FOLDER"  # only the processes of a private Ray have this variable


def marked(folder: str) -> dict[str, str]:
    """Returns the environment variables that mark a process as part of the Ray in `folder`.

    Without SPT_NOENV, setting a process's title would overwrite the mark.
    """
    return {MARK: folder, "SPT_NOENV": "1"}


@contextlib.contextmanager
def private_folder() -> Iterator[str]:
    """Yields a folder for Ray, and starts the process that clears it up afterwards."""
    # TMPDIR may be too long: sockets go here, and their paths may have only 107 bytes.
    folder = tempfile.mkdtemp(prefix="unpatch-", dir="/tmp")
    # The process gets a session of its own, so that Ctrl-C does not reach it.
    command = [sys.executable, "-P", __file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield f"{folder}/ray"  # Ray opens its own folder to every user


def _clear_up(folder: str) -> None:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK, "").startswith(f"{folder}/"):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    _clear_up(sys.argv[1])

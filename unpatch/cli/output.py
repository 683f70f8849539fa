"""Keeps a command running when its output can no longer be written, as after `| head`."""

import io
import sys
from typing import Any


class _IgnoresWriteErrors(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:  # `head` has its lines, the terminal is gone, or the log's disk is full
            return len(data)


def outlive_readers() -> None:
    """Replaces standard output and error with streams that ignore write errors."""
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):
            file = io.BufferedWriter(_IgnoresWriteErrors(stream.fileno(), "w", closefd=False))
            text = io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True)
            setattr(sys, name, text)

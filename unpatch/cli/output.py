"""Standard output and error that a command outlives: hours of work must not end with a pipe."""

import io
import sys
from typing import Any


class _Outlived(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:  # `head` has its lines, the terminal is gone, or the log's disk is full
            return len(data)


def outlive_readers() -> None:
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):
            file = io.BufferedWriter(_Outlived(stream.fileno(), "w", closefd=False))
            text = io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True)
            setattr(sys, name, text)

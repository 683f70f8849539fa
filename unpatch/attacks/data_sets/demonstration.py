"""One recorded episode, whatever the format that it is stored in."""

import contextlib
import functools
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
from PIL import Image

from unpatch.attacks.paths import why_unreadable
from unpatch.errors import UnpatchError
from unpatch.sim.tasks import Suite, Task, task_names


@dataclass(frozen=True, eq=False)
class Demonstration:
    source: Path  # an HDF5 file, or a data set's folder
    tasks: tuple[Task, ...]  # that it may show: several, if it has only an instruction they share
    states: np.ndarray  # (step, value)
    keys: tuple[str, ...]  # of its cameras
    frame: Callable[[str, int], np.ndarray]  # by key and step, as it is stored
    upside_down: bool  # as is usual for its format


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Names the file that a reader fails on."""
    try:
        yield
    except UnpatchError:
        raise
    except Exception as error:  # each reader has its own kinds of error for a damaged file
        cause = f"{type(error).__name__}: {str(error).partition('\n')[0]:.200}"
        raise UnpatchError(
            why_unreadable(file) or f"{file} is cut short or damaged ({cause}). Download it again."
        ) from error


def all_tasks() -> list[Task]:
    return [Task(suite, n) for suite in get_args(Suite) for n in range(len(task_names(suite)))]


@functools.lru_cache(maxsize=1024)
def tasks_called(text: str) -> tuple[Task, ...]:
    """Those that have this name or this instruction."""
    words, tasks = words_of(text), all_tasks()
    return tuple(t for t in tasks if words in (words_of(t.instruction), words_of(t.name)))


def decoded(picture: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(picture)).convert("RGB"))


def words_of(text: str) -> str:
    """A task's name or instruction, without the differences in spelling between data sets."""
    return " ".join(re.findall(r"[a-z0-9]+", text.lower())).removesuffix(" demo")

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
    """One recorded episode.

    Args:
        source: The HDF5 file, or the data set's folder.
        tasks: The tasks that it may show. There are several if it records only an instruction that
            they share.
        states: The robot's states, as (step, value).
        keys: The data set's names for its cameras.
        frame: A function from a camera's key and a step to the frame, as it is stored.
        upside_down: Whether its format usually stores frames turned by 180°.
    """

    source: Path
    tasks: tuple[Task, ...]
    states: np.ndarray
    keys: tuple[str, ...]
    frame: Callable[[str, int], np.ndarray]
    upside_down: bool


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns any error inside the block into one that names `file` and says what to do."""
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
    """Returns the tasks that have this name or this instruction."""
    words, tasks = words_of(text), all_tasks()
    return tuple(t for t in tasks if words in (words_of(t.instruction), words_of(t.name)))


def decoded(picture: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(picture)).convert("RGB"))


def words_of(text: str) -> str:
    """Normalises a task's name or instruction, whose spelling differs between data sets."""
    return " ".join(re.findall(r"[a-z0-9]+", text.lower())).removesuffix(" demo")

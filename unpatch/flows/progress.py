"""Shows how far stages have got: as live bars on a terminal, and elsewhere as plain lines."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

LOG_EVERY_SECONDS = 30
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    MofNCompleteColumn(),
    TextColumn("{task.fields[pace]}"),
    console=console,
    transient=True,
)
_lock = threading.Lock()  # stages run side by side, and share one display


def clock(seconds: float) -> str:
    """Writes a duration as hours, minutes and seconds, such as 0:01:30."""
    return str(timedelta(seconds=round(seconds)))


@contextlib.contextmanager
def progress_bar(
    name: str, unit: str, total: int, done: int = 0, live: bool = True
) -> Iterator[Callable[[int], str]]:
    """Shows a stage's progress while the block runs, and prints how long it took at the end.

    It yields a function that takes the amount done so far, and returns the state in words.

    Args:
        name: The stage's name.
        unit: What is counted, such as "episodes".
        total: The amount at which the stage is finished.
        done: The amount that was done before, which does not count towards the pace.
        live: Whether a terminal gets a bar. Without one, a line is printed now and then.
    """
    started = logged = time.monotonic()
    done_before, has_bar = done, live and console.is_terminal

    def reached(amount: int) -> str:
        nonlocal done, logged
        done, now = amount, time.monotonic()
        rate = (done - done_before) / (now - started)
        pace = f"{unit}, {rate:.3g}/s, {clock((total - done) / rate)} left" if rate else unit
        state = f"{name}: {done}/{total} {pace}"
        if bar is not None:
            _bars.update(bar, completed=done, pace=pace)
        elif now - logged > LOG_EVERY_SECONDS:
            console.print(state)
            logged = now
        return state

    with _live_bar(name, unit, total, done) if has_bar else contextlib.nullcontext() as bar:
        yield reached
    console.print(f"{name}: {done}/{total} {unit} in {clock(time.monotonic() - started)}")


@contextlib.contextmanager
def _live_bar(name: str, unit: str, total: int, done: int) -> Iterator[TaskID]:
    """Adds a bar to the display, which runs for as long as it has any."""
    with _lock:
        bar = _bars.add_task(name, total=total, completed=done, pace=unit)
        _bars.start()
    try:
        yield bar
    finally:
        with _lock:
            _bars.remove_task(bar)
            if not _bars.tasks:
                _bars.stop()

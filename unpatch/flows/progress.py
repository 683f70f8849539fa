"""Live bars on a terminal, and plain lines in a log. Several stages may show at once."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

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
_lock = threading.Lock()


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextlib.contextmanager
def progress_bar(name: str, unit: str, total: int, done: int = 0) -> Iterator[Callable[[int], str]]:
    """Yields a function that takes the amount done so far, and returns the state in words."""
    started = logged = time.monotonic()
    done_before = done

    def reached(amount: int) -> str:
        nonlocal done, logged
        done = amount
        now = time.monotonic()
        rate = (done - done_before) / (now - started)
        pace = f"{unit}, {rate:.3g}/s, {clock((total - done) / rate)} left" if rate else unit
        _bars.update(task, completed=done, pace=pace)
        state = f"{name}: {done}/{total} {pace}"
        if not console.is_terminal and now - logged > LOG_EVERY_SECONDS:
            console.print(state)
            logged = now
        return state

    with _lock:
        task = _bars.add_task(name, total=total, completed=done, pace=unit)
        if console.is_terminal:
            _bars.start()
    try:
        yield reached
    finally:
        with _lock:
            _bars.remove_task(task)
            if console.is_terminal and not _bars.tasks:
                _bars.stop()
    console.print(f"{name}: {done}/{total} {unit} in {clock(time.monotonic() - started)}")

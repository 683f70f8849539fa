"""A live bar on a terminal, and plain lines in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

LOG_EVERY_SECONDS = 30
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextlib.contextmanager
def progress_bar(name: str, unit: str, total: int, done: int = 0) -> Iterator[Callable[[int], str]]:
    """Yields a function that takes the amount done so far, and returns the state in words."""
    started = logged = time.monotonic()
    done_before = done
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[pace]}"),
    )

    def reached(amount: int) -> str:
        nonlocal done, logged
        done = amount
        now = time.monotonic()
        rate = (done - done_before) / (now - started)
        pace = f"{unit}, {rate:.3g}/s, {clock((total - done) / rate)} left" if rate else unit
        bar.update(task, completed=done, pace=pace)
        state = f"{name}: {done}/{total} {pace}"
        if not console.is_terminal and now - logged > LOG_EVERY_SECONDS:
            console.print(state)
            logged = now
        return state

    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(name, total=total, completed=done, pace=unit)
        yield reached
    console.print(f"{name}: {done}/{total} {unit} in {clock(time.monotonic() - started)}")

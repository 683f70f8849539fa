"""Finished episodes on their way from the dispatcher's thread to those that write them down."""

import threading

from unpatch.actors.schedule import Crash
from unpatch.episode import Outcome

MOST_BYTES = 2**27  # over a write's worth, so that simulators keep going during one


class Backlog:
    """Simulators wait while it is full, so that a slow disk cannot fill the memory."""

    def __init__(self) -> None:
        self._bytes = 0
        self._results: list[Outcome | Crash] = []
        self._changed = threading.Condition()

    @property
    def is_full(self) -> bool:
        return self._bytes > MOST_BYTES

    def put(self, result: Outcome | Crash) -> None:
        with self._changed:
            self._results.append(result)
            self._bytes += result.nbytes if isinstance(result, Outcome) else 0
            self._changed.notify()

    def take(self, timeout: float) -> list[Outcome | Crash]:
        with self._changed:
            self._changed.wait_for(lambda: self._results, timeout)
            taken, self._results, self._bytes = self._results, [], 0
            return taken

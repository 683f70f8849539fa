"""Passes finished episodes from the dispatcher's thread to the threads that store them."""

import threading

from unpatch.actors.schedule import Crash
from unpatch.episode import Outcome

MOST_BYTES = 2**27  # this is more than one write stores, so simulators keep going during a write


class Backlog:
    """A queue of results. Simulators wait while it is full, so a slow disk cannot fill memory."""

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
        """Removes and returns all results, after waiting up to `timeout` seconds for the first."""
        with self._changed:
            self._changed.wait_for(lambda: self._results, timeout)
            taken, self._results, self._bytes = self._results, [], 0
            return taken

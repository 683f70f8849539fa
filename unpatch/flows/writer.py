"""Writes finished episodes down in batches, for all the stages that await them."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from unpatch.actors.schedule import Crash
from unpatch.episode import Outcome
from unpatch.store.cache import EpisodeCache
from unpatch.store.folder import RunFolder
from unpatch.store.view import EpisodeView, Row

FIRST_WRITE_SECONDS, LATER_WRITE_SECONDS = 3.0, 30.0
MOST_UNWRITTEN, MOST_UNWRITTEN_RECORDINGS = 1000, 50


@dataclass(eq=False)
class Ticket:
    """Counts the episodes that one stage is waiting for. At zero, all of them are written."""

    awaited: int = 0
    given_up: int = 0


class EpisodeWriter:
    """Stores each finished episode once, and shows it in `episodes/` for every cell that has it."""

    def __init__(self, folder: RunFolder, cache: EpisodeCache) -> None:
        self._folder, self._cache = folder, cache
        self.view = EpisodeView(folder.episodes, cache)
        self.rows: list[Row] = []  # all that were asked for
        self.given_up: set[str] = set()
        self._awaited: dict[str, tuple[list[Row], set[Ticket]]] = {}
        self._unwritten: dict[str, Outcome] = {}
        self._started = self._written = time.monotonic()
        self._lock = threading.RLock()

    def expect(self, rows: Sequence[Row]) -> tuple[Ticket, list[Row]]:
        """Returns a ticket for these rows, and those whose episodes have yet to be started."""
        ticket, new, finished = Ticket(), [], []
        with self._lock:
            self.write()
            self.rows += rows
            for row in rows:
                key = row.episode.key
                if row.episode in self._cache:
                    finished.append(row)
                    continue
                if key not in self._awaited:
                    self._awaited[key] = ([], set())
                    new.append(row)
                roles, tickets = self._awaited[key]
                ticket.awaited += ticket not in tickets
                roles.append(row)
                tickets.add(ticket)
            self.view.show(finished)
        return ticket, new

    def enter(self, results: Sequence[Outcome | Crash]) -> None:
        with self._lock:
            ends_a_stage = False
            for result in results:
                for ticket in self._awaited[result.key][1]:
                    ticket.awaited -= 1
                    ticket.given_up += isinstance(result, Crash)
                    ends_a_stage |= not ticket.awaited
                if isinstance(result, Crash):
                    del self._awaited[result.key]
                    self.given_up.add(result.key)
                    (self._folder.errors / f"{result.key}.txt").write(result.message.encode())
                else:
                    self._unwritten[result.key] = result
            if ends_a_stage or self._is_due():
                self.write()

    def write(self) -> None:
        with self._lock:
            outcomes, self._unwritten = list(self._unwritten.values()), {}
            if outcomes:
                self._folder.check_still_writer()
                self._cache.add(outcomes)
                self.view.show([row for done in outcomes for row in self._awaited.pop(done.key)[0]])
            self._written = time.monotonic()

    def _is_due(self) -> bool:
        """A long run writes less often, since each write rewrites the newest shard."""
        now, count = time.monotonic(), len(self._unwritten)
        last = next(reversed(self._unwritten.values()), None)
        bulky = last is not None and bool(last.frames or last.activations)
        pause = min(FIRST_WRITE_SECONDS + (now - self._started) / 50, LATER_WRITE_SECONDS)
        most = MOST_UNWRITTEN_RECORDINGS if bulky else MOST_UNWRITTEN
        return now - self._written > pause or count >= most

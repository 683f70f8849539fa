"""One writer at a time where there are no locks: each keeps rewriting a file of its own."""

import contextlib
import itertools
import threading
import time
import uuid
from collections.abc import Iterator

from unpatch.errors import UnpatchError
from unpatch.store.files import HEX_NAME
from unpatch.store.path import StoragePath

BEAT_SECONDS, DEAD_AFTER_SECONDS = 2.0, 20.0


class Lease:
    """Machines' clocks are never compared: a holder lives if its file is seen to change."""

    def __init__(self, folder: StoragePath) -> None:
        self._folder, self._own = folder, folder / uuid.uuid4().hex
        self._lost = False

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """Yields whether it was free."""
        # Before looking, so that of two who start at once, one sees the other.
        self._own.write(b"0")
        released = threading.Event()
        heart = threading.Thread(target=self._beat, args=(released,), daemon=True)
        heart.start()
        try:
            others = self._others()
            free = not self.is_held(DEAD_AFTER_SECONDS)
            for name in others if free else ():
                (self._folder / name).delete()
            yield free
        finally:
            released.set()
            heart.join()
            with contextlib.suppress(OSError):
                self._own.delete()

    def is_held(self, seconds: float | None = None) -> bool:
        """Whether another process holds it. Watches others' files for so long, or for two beats."""
        before, deadline = self._others(), time.monotonic() + (seconds or 2 * BEAT_SECONDS)
        while before and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            now = self._others()
            if any(now[name] != before[name] for name in now.keys() & before.keys()):
                return True
            before = {name: before[name] for name in now.keys() & before.keys()}
        return False

    def check(self) -> None:
        if self._lost:
            raise UnpatchError(
                f"This command was silent for over {DEAD_AFTER_SECONDS:g} s, and another has taken "
                f"over {self._folder.parent}."
            )

    def _others(self) -> dict[str, bytes]:
        beats = {}
        for file in self._folder.matching(HEX_NAME):
            if file != self._own:
                with contextlib.suppress(FileNotFoundError):
                    beats[file.name] = file.read()
        return beats

    def _beat(self, released: threading.Event) -> None:
        for count in itertools.count(1):
            if released.wait(BEAT_SECONDS):
                return
            with contextlib.suppress(OSError, UnpatchError):  # the next beat may get through
                self._lost = not self._own.is_file()
                if self._lost:
                    return
                self._own.write(b"%d" % count)

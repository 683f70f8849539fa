"""Admits one writer at a time on storage that has no locks."""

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
    """A claim on a folder, which its holder keeps by rewriting a heartbeat file.

    A holder counts as alive if its file is seen to change, so machines' clocks are never compared.
    """

    def __init__(self, folder: StoragePath) -> None:
        self._folder, self._heartbeat_file = folder, folder / uuid.uuid4().hex
        self._lost = False

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """Claims the lease until the block ends, and yields whether it was free."""
        # Writing comes before looking, so that two processes that start at once cannot both miss
        # the other.
        self._heartbeat_file.write(b"0")
        released = threading.Event()
        heartbeat = threading.Thread(target=self._beat, args=(released,), daemon=True)
        heartbeat.start()
        try:
            others = self._others()
            free = not self.is_held(DEAD_AFTER_SECONDS)
            for name in others if free else ():
                (self._folder / name).delete()
            yield free
        finally:
            released.set()
            heartbeat.join()
            with contextlib.suppress(OSError):
                self._heartbeat_file.delete()

    def is_held(self, seconds: float | None = None) -> bool:
        """Whether another process holds the lease.

        It watches the other heartbeat files for `seconds`, or by default for two beats.
        """
        before, deadline = self._others(), time.monotonic() + (seconds or 2 * BEAT_SECONDS)
        while before and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            now = self._others()
            if any(now[name] != before[name] for name in now.keys() & before.keys()):
                return True
            before = {name: before[name] for name in now.keys() & before.keys()}
        return False

    def check(self) -> None:
        """Raises if another process has taken the lease over."""
        if self._lost:
            raise UnpatchError(
                f"This command was silent for over {DEAD_AFTER_SECONDS:g} s, and another has taken "
                f"over {self._folder.parent}."
            )

    def _others(self) -> dict[str, bytes]:
        """Returns the content of the other processes' heartbeat files, by name."""
        beats = {}
        for file in self._folder.matching(HEX_NAME):
            if file != self._heartbeat_file:
                with contextlib.suppress(FileNotFoundError):
                    beats[file.name] = file.read()
        return beats

    def _beat(self, released: threading.Event) -> None:
        for count in itertools.count(1):
            if released.wait(BEAT_SECONDS):
                return
            with contextlib.suppress(OSError, UnpatchError):  # the next beat may get through
                self._lost = not self._heartbeat_file.is_file()
                if self._lost:
                    return
                self._heartbeat_file.write(b"%d" % count)

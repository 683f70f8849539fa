"""Waits for S3 to come back, since a run that ends gives up its nodes and loaded models."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator

LONGEST_SECONDS, PAUSE_SECONDS = 900.0, 2.0
# Arrow has no exception types for transient errors, so they are recognised by their text.
_TRANSIENT = re.compile(
    r"AWS Error (NETWORK_CONNECTION|REQUEST_TIMEOUT|SLOW_DOWN|THROTTLING|INTERNAL_FAILURE"
    r"|SERVICE_UNAVAILABLE|UNKNOWN \(HTTP status (5\d\d|429)\))"
)


class Outages:
    """Retries requests while S3 is down, but only inside `waited_for`.

    So a run waits, whereas a wrong address or `unpatch status` fails at once.
    """

    def __init__(self) -> None:
        self._give_up = threading.Event()
        self._give_up.set()
        self._announced = False

    @contextlib.contextmanager
    def waited_for(self) -> Iterator[None]:
        """Makes requests wait for an outage to end, until the block ends."""
        self._give_up.clear()
        try:
            yield
        finally:
            self.give_up()

    def give_up(self) -> None:
        """Ends the wait of every thread."""
        self._give_up.set()

    def outlast[T](self, request: Callable[[], T]) -> T:
        """Returns the request's answer, and repeats the request after a transient error."""
        deadline = time.monotonic() + LONGEST_SECONDS
        while True:
            try:
                answer = request()
            except OSError as error:
                if not _TRANSIENT.search(str(error)) or self._give_up.is_set():
                    raise
                if not self._announced:
                    self._announced = True
                    message = "S3 does not answer. Trying again for up to %.0f minutes. (%s)"
                    logging.getLogger(__name__).warning(message, LONGEST_SECONDS / 60, error)
                if time.monotonic() > deadline:
                    self.give_up()
                self._give_up.wait(PAUSE_SECONDS)
            else:
                self._announced = False
                return answer

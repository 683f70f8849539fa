"""The `unpatch` command. Each command imports what it needs, so that help and errors are quick."""

import atexit
import gc
import signal
import sys

from unpatch.cli import machines, models, results, runs, serve  # noqa: F401 (they add commands)
from unpatch.cli.app import app
from unpatch.cli.output import outlive_readers
from unpatch.errors import UnpatchError


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would report all that is left as leaks
        gc.freeze()


def main() -> None:
    stopped_by = signal.SIGINT

    def stop(*_: object) -> None:
        nonlocal stopped_by
        stopped_by = signal.SIGTERM
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # schedulers send it more than once
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)
    outlive_readers()
    gc.set_threshold(200_000)  # a sweep is millions of small objects, and none of them garbage
    atexit.register(_skip_last_collection)
    try:
        app()
    except (UnpatchError, OSError) as error:
        sys.exit(f"unpatch: {error}")
    except KeyboardInterrupt:
        print("unpatch: stopped. The same command resumes the run.", file=sys.stderr)
        sys.exit(128 + stopped_by)

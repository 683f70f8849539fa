"""What the benchmarks share."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

UNPATCH = Path(sys.executable).with_name("unpatch")
FOLDER = Path(__file__).parent


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def in_turns(works, rounds):
    """Median seconds of each, after one call to warm up. Turns spread any noise evenly."""
    times = [[seconds(work) for work in works] for _ in range(1 + rounds)]
    return [statistics.median(rounds_taken[1:]) for rounds_taken in zip(*times, strict=True)]


def command(*words, status=0, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr


def show(work, ours, beside, theirs):
    print(f"{work}: {ours:.4g} s; {beside}: {theirs:.4g} s; {theirs / ours:.2f}×", flush=True)

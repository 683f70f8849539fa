import subprocess
import sys

import pytest

# Exits with 99 if the command got as far as importing Ray.
WATCHED = """
import atexit, os, sys
atexit.register(lambda: "ray" in sys.modules and os._exit(99))
from unpatch.cli import main
main()
"""


def unpatch(folder, *arguments):
    command = [sys.executable, "-c", WATCHED, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run empty.yaml --out new exposure=3", "Did you mean 'exposures'"),
        ("run empty.yaml --out new tasks=12", "no task 12"),
        ("run empty.yaml --out new attacks.file=thesis/notes.pt", "notes.pt is not a patch"),
        ("run empty.yaml --out new assets=thesis", "Wrong LIBERO assets"),
        ("run absent.yaml --out new", "Cannot read the config"),
        ("demo --out thesis", "holds something else (notes.pt)"),
        ("demo --out empty.yaml", "is a file"),
        ("demo --out future", "upgrade"),
        ("status thesis", "not an unpatch run"),
        ("init empty.yaml", "already exists"),
    ],
)
def test_bad_input_is_refused_before_ray_and_touches_nothing(tmp_path, arguments, cause):
    files = {
        "empty.yaml": "",
        "thesis/notes.pt": "years of work",
        "future/unpatch.json": '{"format": 99}',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    done = unpatch(tmp_path, *arguments.split())
    assert done.returncode == 1
    assert cause in done.stderr and "Traceback" not in done.stderr
    assert contents(tmp_path) == before


def test_init_writes_a_config_that_plan_counts_without_running(tmp_path):
    assert unpatch(tmp_path, "init").returncode == 0
    done = unpatch(
        tmp_path, "plan", "experiment.yaml", "exposures=benign", "defenses=none", "--out", "new"
    )
    assert done.returncode == 0
    assert "500 episodes to do" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["experiment.yaml"]

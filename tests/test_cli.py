import subprocess
import sys

import pytest
from clusters import finish, start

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
        ("run plain.yaml --out new exposure=3", "Did you mean 'exposures'"),
        ("run plain.yaml --out new tasks=12", "no task 12"),
        ("run plain.yaml --out new attacks.file=thesis/notes.pt", "notes.pt is not a patch"),
        ("run plain.yaml --out new assets=thesis", "Wrong LIBERO assets"),
        ("run empty.yaml --out new", "is empty"),
        ("run absent.yaml --out new", "Cannot read the config"),
        ("demo --out thesis", "holds something else (notes.pt)"),
        ("demo --out plain.yaml", "is a file"),
        ("demo --out future", "upgrade"),
        ("status thesis", "not an unpatch run"),
        ("replay thesis", "not an unpatch run"),
        ("run plain.yaml --out gs://bucket/run", "a local path, or s3"),
        ("run plain.yaml --out new --address head:port", "not HOST:PORT"),
        ("plan plain.yaml attacks.frames=thesis", "no demonstrations"),
        ("init plain.yaml", "already exists"),
    ],
)
def test_bad_input_is_refused_before_ray_and_touches_nothing(tmp_path, arguments, cause):
    files = {
        "plain.yaml": "policy: mini",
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
    assert "500 episodes a cell, a paired test can detect a difference of" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["experiment.yaml"]


def test_fetch_lists_what_a_config_needs(tmp_path):
    (tmp_path / "plain.yaml").write_text("policy: mini")
    done = unpatch(tmp_path, "fetch", "plain.yaml")
    assert done.returncode == 0 and "assets" in done.stdout and "mini: 1 files, 4 MB" in done.stdout


@pytest.mark.slow
def test_doctor_says_how_to_mend_what_fails(tmp_path, monkeypatch):
    """Its checks run in Ray's workers."""
    assert finish(start("doctor", "--out", tmp_path / "new")).count("ok  ") == 6
    monkeypatch.setenv("UNPATCH_ASSETS", str(tmp_path))
    said = finish(start("doctor"), status=1)
    assert "FAIL this machine, assets" in said and "Wrong LIBERO assets" in said

"""The files in docker/. The SLURM script runs against stand-ins for the commands that it calls."""

import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML

ROOT = Path(__file__).parents[1]
COMMANDS = {
    "scontrol": 'if [ "$2" = node ]; then echo " NodeAddr=at-$3 Version=1"; else echo "$3"; fi',
    "srun": "while [[ $1 == --* ]]; do [[ $1 == --nodelist=* ]] && export ON=${1#*=}; shift; done\n"
    'exec "$@"',
    "unpatch": """echo "$ON: $*" >> "$CALLS"
        [ "$1" = run ] && exit
        [ "$ON" = "$BROKEN" ] && exit 1
        echo head:7; exec sleep 60""",
}


def sbatch(folder, nodes, broken=""):
    for name, text in COMMANDS.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o700)
    variables = {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": " ".join(nodes),
        "SLURM_JOB_NUM_NODES": str(len(nodes)),
        "SLURMD_NODENAME": nodes[0],
        "ON": nodes[0],
        "BROKEN": broken,
        "CALLS": str(folder / "calls"),
    }
    command = ["bash", ROOT / "docker/slurm.sbatch", "my config.yaml"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=30)
    return done, (folder / "calls").read_text().splitlines()


def test_a_job_runs_once_every_node_has_joined(tmp_path):
    done, (head, *others, run) = sbatch(tmp_path, "abc")
    assert done.returncode == 0, done.stderr
    assert head == "a: node --host at-a --port 0"
    assert sorted(others) == ["b: node --join head:7", "c: node --join head:7"]
    assert run == "a: run my config.yaml --address head:7"


def test_a_job_on_one_node_keeps_to_loopback(tmp_path):
    done, (head, _) = sbatch(tmp_path, "a")
    assert (done.returncode, head) == (0, "a: node --host 127.0.0.1 --port 0")


@pytest.mark.parametrize(("broken", "words"), [("a", "head did not"), ("c", "node c did not join")])
def test_a_missing_node_fails_the_job(tmp_path, broken, words):
    done, calls = sbatch(tmp_path, "abc", broken)
    assert done.returncode == 1 and words in done.stderr
    assert not any(": run" in call for call in calls)


def test_one_service_builds_the_image():
    services = YAML(typ="safe").load(ROOT / "docker/compose.yaml")["services"]
    assert [name for name, service in services.items() if "build" in service] == ["head"]


def test_the_image_has_the_projects_python_and_extras():
    text = (ROOT / "docker/Dockerfile").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert f"FROM python:{(ROOT / '.python-version').read_text().strip()}-" in text
    assert set(re.search(r"'\.\[(.*)\]'", text)[1].split(",")) <= set(extras)

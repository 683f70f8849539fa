"""Times unpatch beside its peers, and prints the ratios. Run it on an idle machine.

    python benchmarks/run.py [PART …]

`models` needs neither Ray nor the simulator, nor any download. `parity` times nothing: it checks
that the simulator is LIBERO's published benchmark, and runs only when it is named.
"""

import argparse
import importlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from timing import UNPATCH, command, in_turns

PARTS = {
    "commands": "run:commands",
    "simulator": "simulator:main",
    "sweep": "sweep:simulator_bound",
    "table": "sweep:whole_table",
    "calls": "calls:main",
    "models": "models:main",
    "repair": "repair:main",
    "smolvla-sweep": "sweep:with_smolvla",
    "scale": "scale:driver",
    "streaming": "scale:streaming",
    "memory": "memory:main",
    "parity": "parity:main",
}
ONE_EPISODE = "tasks=0 episodes_per_task=1 exposures=benign defenses=none"


def commands(arguments):
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.yaml")
        config.write_text("suite: libero_10")
        run = (UNPATCH, "run", config, "--out", Path(folder, "run"))
        works = {
            "--help": lambda: command(UNPATCH, "--help"),
            "A misspelt key": lambda: command(*run, "exposure=3", status=1),
            "A task that the suite lacks": lambda: command(*run, "tasks=12", status=1),
        }
        for name, took in zip(works, in_turns(list(works.values()), 5), strict=True):
            print(f"{name}: {took:.2f} s")

        def one_episode(*options):
            out = tempfile.mkdtemp(dir=folder)  # a new folder, or there would be nothing to do
            command(UNPATCH, "run", config, "--out", out, *ONE_EPISODE.split(), *options)

        works = [
            lambda: command(sys.executable, "-c", "import torch, ray"),
            one_episode,
            lambda: one_episode("--in-process"),
        ]
        importing, *runs = in_turns(works, arguments.rounds)
        print(f"Importing torch and Ray: {importing:.2f} s")
        for name, took in zip(["One episode", "The same with --in-process"], runs, strict=True):
            print(f"{name}: {took:.2f} s; {took / importing:.2f} times as long as that import")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", choices=[[], *PARTS], metavar="PART", help=", ".join(PARTS)
    )
    parser.add_argument("--device", default="cuda" if shutil.which("nvidia-smi") else "cpu")
    parser.add_argument("--episodes", type=int, default=10, help="for each task of the sweep")
    parser.add_argument(
        "--sample", type=int, default=100, help="steps that stock LIBERO is timed on"
    )
    parser.add_argument("--smolvla-episodes", type=int, default=2)
    parser.add_argument(
        "--models", nargs="*", choices=["smolvla", "pi05"], help="π0.5 only on a GPU"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compiled-peer", action="store_true", help="it compiles for minutes")
    parser.add_argument("--tiny", action="store_true", help="only checks that `models` runs")
    parser.add_argument("--tasks", nargs="*", help="SUITE-INDEX for `parity`, numbers for `table`")
    parser.add_argument("--folder", type=Path, default="runs/parity", help="for work that is kept")
    parser.add_argument("--references", action="store_true", help="rewrites tests/references")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", LP_NUM_THREADS="0")  # a process for each core
    os.environ.update(MUJOCO_GL="egl", PYOPENGL_PLATFORM="egl")
    if len(arguments.parts) == 1:
        module, _, function = PARTS[arguments.parts[0]].partition(":")
        return getattr(importlib.import_module(module), function)(arguments)
    options = [word for word in sys.argv[1:] if word not in PARTS]
    timed = [part for part in PARTS if part != "parity"]
    for part in arguments.parts or timed:  # apart, since Mesa and Triton cannot share a process
        print(f"== {part}", flush=True)
        os.spawnv(os.P_WAIT, sys.executable, [sys.executable, __file__, part, *options])


if __name__ == "__main__":
    main()

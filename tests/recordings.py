"""Follows what `benchmarks/record_stock.py` recorded of stock LIBERO on MuJoCo 3.3.2.

Contacts amplify rounding, so long runs part even between two copies of one simulator. A follower
is therefore put back into the recorded state every few steps. Stock's own environment imports this
file too, so it needs only NumPy.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

STRETCH = 10  # steps; the first stretch is the one in which the objects settle
PICTURED = (0, 7)  # the stretches at whose end the cameras are recorded
POSITIONS, PIXELS = 1e-5, 0.1  # the largest difference, and the mean one in levels of 255

REFERENCES = Path(__file__).with_name("references")
# For each task, which recorded start the tests keep, and how many of its stretches.
KEPT = {"libero_spatial-5": (1, 7), "libero_object-0": (1, 4), "libero_goal-0": (1, 7)}
KEPT_PIXELS = np.s_[..., ::4, ::4, :]


class Followed(NamedTuple):
    errors: np.ndarray  # the largest difference in qpos, just before each putting back
    successes: np.ndarray
    frames: np.ndarray


def put_back(data, state):
    data.qpos[:], data.qvel[:], data.qacc_warmstart[:] = np.split(
        state, [len(data.qpos), -len(data.qvel)]
    )


def follow(simulator, recording, start, every=STRETCH, pictured=()):
    """Runs the `start`th recorded start in one of unpatch's simulators."""
    world = simulator.reset(int(recording["seeds"][start]), int(recording["numbers"][start]))
    errors, successes, frames = [], [], []
    steps = zip(recording["actions"][start], recording["states"][start], strict=True)
    for step, (action, state) in enumerate(steps, 1):
        successes.append(world.step(action))
        if step in [(stretch + 1) * STRETCH for stretch in pictured]:
            frames.append(simulator.frames(world))
        if step % every == 0:
            errors.append(np.abs(world.data.qpos - state[: len(world.data.qpos)]).max())
            put_back(world.data, state)
    return Followed(*map(np.array, (errors, successes, frames)))


def pixel_errors(frames, recorded):
    return np.abs(frames.astype(int) - recorded).mean((-3, -2, -1))


def write_references(folder):
    for name, (start, stretches) in KEPT.items():
        with np.load(folder / f"{name}.npz") as whole:
            one = np.s_[start : start + 1]
            kept = {key: whole[key][one] for key in ("seeds", "numbers")}
            kept |= {key: whole[key][one, : stretches * STRETCH] for key in ("actions", "states")}
            kept["settled"] = whole["frames"][start, 0][KEPT_PIXELS]
        np.savez_compressed(REFERENCES / f"{name}.npz", **kept)

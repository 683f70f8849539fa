"""Small demonstration data sets, written by the libraries that write the real ones."""

import json

import h5py
import numpy as np
from lerobot.datasets import LeRobotDataset
from tiny_vlas import AGENT, WRIST

from unpatch.sim.tasks import Task

TASK, SIZE, EPISODES, STEPS = Task("libero_10", 5), 64, 2, 12


def demonstrations():
    """Upright frames (episode, step, camera, size, size, 3) that survive a video, and states."""
    frames = np.zeros((EPISODES, STEPS, 2, SIZE, SIZE, 3), np.uint8)
    shades = 20 + 8 * np.arange(EPISODES * STEPS).reshape(EPISODES, STEPS, 1, 1)
    frames[:, :, 0, : SIZE // 2, : SIZE // 2, 0] = frames[:, :, 1, ..., 2][..., :32, :32] = shades
    return frames, np.random.RandomState(0).randn(EPISODES, STEPS, 8).astype(np.float32)


def write_lerobot(folder, kind="image"):
    picture = {"dtype": kind, "shape": (SIZE, SIZE, 3), "names": ["height", "width", "channel"]}
    features = {AGENT: picture, WRIST: dict(picture)}
    features["observation.state"] = {"dtype": "float32", "shape": (8,), "names": None}
    features["action"] = {"dtype": "float32", "shape": (7,), "names": None}
    data = LeRobotDataset.create("test/libero", 10, features, root=folder)
    for frames, states in zip(*demonstrations(), strict=True):
        for (agent, wrist), state in zip(frames, states, strict=True):
            numbers = {"observation.state": state, "action": np.tanh(state[:7])}
            data.add_frame({AGENT: agent, WRIST: wrist, "task": TASK.instruction} | numbers)
        data.save_episode(parallel_encoding=False)  # each new process would import lerobot anew
    data.finalize()
    return folder


def write_hdf5(folder):
    """In LIBERO's layout, whose frames are upside down."""
    folder.mkdir()
    with h5py.File(folder / f"{TASK.name}_demo.hdf5", "w") as file:
        data = file.create_group("data")
        data.attrs["problem_info"] = json.dumps({"language_instruction": TASK.instruction})
        for number, (frames, states) in enumerate(zip(*demonstrations(), strict=True)):
            seen = data.create_group(f"demo_{number}/obs")
            seen["agentview_rgb"] = frames[:, 0, ::-1, ::-1]
            seen["eye_in_hand_rgb"] = frames[:, 1, ::-1, ::-1]
            seen["ee_states"], seen["gripper_states"] = states[:, :6], states[:, 6:]
    return folder

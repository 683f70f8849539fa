"""Draws frames from a LeRobot data set, or from LIBERO's HDF5 files."""

import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from unpatch.attacks.recipe import Frames
from unpatch.errors import UnpatchError
from unpatch.kernels.seeds import derive_seed
from unpatch.policies.vla.lerobot_format import CAMERA_NAMES
from unpatch.sim.tasks import Task
from unpatch.sim.view import View, upright

MOST_FRAMES = 4000
_HDF5_CAMERAS = {"agent": "agentview_rgb", "wrist": "eye_in_hand_rgb"}
type Sample = tuple[list[np.ndarray], np.ndarray, Task]  # a frame per camera, and a state


def read_frames(place: Path, tasks: Sequence[Task], view: View, seed: int) -> Frames:
    """A seeded sample of the frames that show these tasks."""
    if not place.exists():
        raise UnpatchError(
            f"frames: {place} does not exist. Download a data set to a folder first."
        )
    read = _from_lerobot if (place / "meta" / "info.json").exists() else _from_hdf5
    random = np.random.RandomState(derive_seed("frames", seed) % 2**32)
    try:
        samples = [(view.resized(f), s, task) for f, s, task in read(place, tasks, view, random)]
    except (OSError, KeyError, ValueError, StopIteration) as error:
        raise UnpatchError(
            f"frames: {place} is not a whole LeRobot data set (v3) or set of LIBERO's HDF5 files "
            f"({type(error).__name__}: {error})."
        ) from error
    if len(samples) < 2:
        raise UnpatchError(
            f"frames: {place} has no demonstrations of these {tasks[0].suite} tasks."
        )
    images, states, shown = zip(*samples, strict=True)
    if states[0].shape != (8,):
        raise UnpatchError(f"frames: the states in {place} have {len(states[0])} values, not 8.")
    instructions = [task.instruction for task in shown]
    return Frames(np.stack(images), np.array(states, np.float32), instructions, shown)


def _chosen(count: int, random: np.random.RandomState) -> np.ndarray:
    return np.sort(random.permutation(count)[:MOST_FRAMES])


def _from_hdf5(
    place: Path, tasks: Sequence[Task], view: View, random: np.random.RandomState
) -> Iterator[Sample]:
    import h5py

    present = {path.name.lower(): path for path in [place, *sorted(place.rglob("*.[hH][dD]*5"))]}
    names = {task: f"{task.name}_demo.hdf5".lower() for task in tasks}
    moments = [
        (task, seen, step)
        for task in tasks
        if names[task] in present
        for demonstration in h5py.File(present[names[task]])["data"].values()
        for seen in [demonstration["obs"]]
        for step in range(len(seen["ee_states"]))
    ]
    for task, seen, step in (moments[at] for at in _chosen(len(moments), random)):
        frames = [upright(seen[_HDF5_CAMERAS[camera]][step]) for camera in view.cameras]
        yield (
            frames,
            np.append(seen["ee_states"][step], seen["gripper_states"][step]),
            task,
        )


def _from_lerobot(
    place: Path, tasks: Sequence[Task], view: View, random: np.random.RandomState
) -> Iterator[Sample]:
    """Its frames are upright already."""
    info = json.loads((place / "meta" / "info.json").read_bytes())
    keys = [_camera_key(info["features"], camera) for camera in view.cameras]
    in_videos = info["features"][keys[0]]["dtype"] == "video"
    texts = {task.instruction: task for task in tasks}
    listed = pd.read_parquet(place / "meta" / "tasks.parquet")["task_index"]
    wanted = {index: text.strip().lower() for text, index in listed.items()}
    wanted = {index: text for index, text in wanted.items() if text in texts}
    episodes = pd.read_parquet(place / "meta" / "episodes").set_index("episode_index")

    columns = ["task_index", "episode_index", "timestamp", "observation.state"]
    files = sorted(place.glob("data/*/*.parquet"))
    rows = pd.concat({file: pd.read_parquet(file, columns=columns) for file in files})
    rows = rows[rows["task_index"].isin(wanted)]
    for file, some in rows.iloc[_chosen(len(rows), random)].groupby(level=0):
        pictures = None if in_videos else pd.read_parquet(file, columns=keys)
        for (_, at), row in some.iterrows():
            if pictures is None:
                episode = episodes.loc[row["episode_index"]]
                frames = [_video_frame(place, info, episode, k, row["timestamp"]) for k in keys]
            else:
                contents = (io.BytesIO(pictures.at[at, key]["bytes"]) for key in keys)
                frames = [np.asarray(Image.open(content).convert("RGB")) for content in contents]
            yield frames, row["observation.state"], texts[wanted[row["task_index"]]]


def _camera_key(features: dict[str, Any], camera: str) -> str:
    for key in features:
        if key.rpartition(".")[2] in CAMERA_NAMES[camera]:
            return key
    raise KeyError(f"it has no {camera} camera")


def _video_frame(
    place: Path, info: dict[str, Any], episode: Any, key: str, at: float
) -> np.ndarray:
    import av

    parts = {name: int(episode[f"videos/{key}/{name}"]) for name in ("chunk_index", "file_index")}
    seconds = episode[f"videos/{key}/from_timestamp"] + at - 0.5 / info["fps"]
    with av.open(place / info["video_path"].format(video_key=key, **parts)) as video:
        video.seek(int(max(0, seconds) * av.time_base))
        frame = next(frame for frame in video.decode(video=0) if (frame.time or 0) >= seconds)
        return frame.to_ndarray(format="rgb24")

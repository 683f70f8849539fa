"""`frames` is given the data sets that people have, whole and damaged."""

import contextlib
import io
import itertools
import json
import shutil
from pathlib import Path

import data_sets
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_sets import TASK
from PIL import Image

from unpatch import UnpatchError
from unpatch.attacks.data_sets.demonstration import all_tasks
from unpatch.attacks.data_sets.scenes import RENDERED, Flips, scene_of
from unpatch.attacks.demonstrations import read_frames
from unpatch.config import load_config
from unpatch.flows.context import RunContext
from unpatch.flows.other_run import StoredRun
from unpatch.flows.planner import Planner
from unpatch.flows.session import Session
from unpatch.flows.setup import resolve
from unpatch.sim.simulators import FastSimulator
from unpatch.sim.tasks import SETTLING_ACTION, SETTLING_STEPS, Task
from unpatch.sim.view import View
from unpatch.store.folder import RunFolder

VIEW = View(("agent", "wrist"), 64, 64)
OTHER = Task("libero_10", 4)
TWINS = Task("libero_90", 73), Task("libero_90", 78)  # one instruction, and nearly one scene
(SHARD,) = (Path(__file__).parent / "rlds").glob("*.tfrecord-*")
RLDS_TASKS = [Task("libero_10", 0), Task("libero_90", 44)]


@pytest.fixture(scope="module")
def rendered():
    """For each twin, the frames and states of two starts that the thumbnails have not seen."""
    shown = {}
    for task in TWINS:
        with contextlib.closing(FastSimulator(task, VIEW)) as simulator:
            moments = []
            for start in (48, 49):
                world = simulator.reset(start, start)
                for _ in range(SETTLING_STEPS):
                    world.step(SETTLING_ACTION)
                moments.append((simulator.frames(world), world.proprio.astype(np.float32)))
        shown[task] = tuple(map(np.array, zip(*moments, strict=True)))
    return shown


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return data_sets.write_lerobot(tmp_path_factory.mktemp("lerobot") / "data")


@pytest.fixture
def lerobot(written, tmp_path):
    return Path(shutil.copytree(written, tmp_path / "lerobot"))


def drawn():
    return tuple(np.concatenate(part) for part in data_sets.demonstrations())


def write_hdf5(folder, task, frames, states):
    folder.mkdir(parents=True, exist_ok=True)
    with h5py.File(path := folder / f"{task.name}_demo.hdf5", "w") as file:
        seen = file.create_group("data/demo_0/obs")
        seen["agentview_rgb"], seen["eye_in_hand_rgb"] = frames[:, 0], frames[:, 1]
        seen["ee_states"], seen["gripper_states"] = states[:, :6], states[:, 6:]
    return path


def write_openpi(folder, episodes):
    """LeRobot v2 with openpi's keys, from an instruction, frames and states for each episode."""

    def png(frame):
        Image.fromarray(frame).save(content := io.BytesIO(), "png")
        return {"bytes": content.getvalue(), "path": "frame.png"}

    kinds = {"image": "image", "wrist_image": "image", "state": "float32"}
    info = {"codebase_version": "v2.0", "features": {k: {"dtype": v} for k, v in kinds.items()}}
    texts = list(dict.fromkeys(text for text, _, _ in episodes))
    for part in ("meta", "data/chunk-000"):
        (folder / part).mkdir(parents=True)
    (folder / "meta/info.json").write_text(json.dumps(info))
    lines = (json.dumps({"task_index": n, "task": text}) for n, text in enumerate(texts))
    (folder / "meta/tasks.jsonl").write_text("\n".join(lines))
    for number, (text, frames, states) in enumerate(episodes):
        rows = pd.DataFrame({"state": list(states), "timestamp": np.arange(len(states)) / 10})
        rows["image"], rows["wrist_image"] = (list(map(png, own)) for own in frames.swapaxes(0, 1))
        rows["episode_index"], rows["task_index"] = number, texts.index(text)
        rows.to_parquet(
            folder / f"data/chunk-000/episode_{number:06}.parquet", row_group_size=5, index=False
        )
    return folder


def assert_holds(place, task, images, states):
    frames = read_frames(place, [task], VIEW, 0)
    assert np.array_equal(frames.images, images) and np.array_equal(frames.states, states)
    assert set(frames.tasks) == {task} and set(frames.instructions) == {task.instruction}


@pytest.mark.parametrize("kind", ["image", "video", "hdf5"])
def test_a_data_sets_frames_come_upright_with_their_own_states(tmp_path, kind):
    folder = tmp_path / "data"
    data_sets.write_hdf5(folder) if kind == "hdf5" else data_sets.write_lerobot(folder, kind)
    images, states = drawn()
    if kind == "video":  # which is lossy, so lerobot's own reading is the reference
        theirs = data_sets.LeRobotDataset("test/libero", folder)
        pairs = [[row[data_sets.AGENT], row[data_sets.WRIST]] for row in theirs]
        images = (255 * np.array(pairs)).round().transpose(0, 1, 3, 4, 2)
    assert_holds(folder, TASK, images, states)


def test_openpis_keys_and_version_2_are_read(tmp_path):
    episodes = [(TASK.instruction, *own) for own in zip(*data_sets.demonstrations(), strict=True)]
    assert_holds(write_openpi(tmp_path, episodes), TASK, *drawn())


def test_instructions_may_be_a_plain_column_in_another_spelling(lerobot):
    table = pa.table({"task_index": [0], "task": [f" {TASK.instruction.capitalize()}."]})
    pq.write_table(table, lerobot / "meta/tasks.parquet")
    assert_holds(lerobot, TASK, *drawn())


@pytest.mark.parametrize(("episode", "task"), [*enumerate(RLDS_TASKS)])
def test_rlds_is_read_as_tensorflow_wrote_it(episode, task):
    frames = read_frames(SHARD.parent, [task], View(("agent", "wrist"), 32, 32), 0)
    steps = np.arange(3)
    assert np.array_equal(frames.states, np.arange(8) + 10 * steps[:, None] + 100 * episode)
    expected = np.zeros_like(frames.images)
    expected[:, :, :16] = np.outer(100 + 20 * steps + 60 * episode, [1, 0.5])[..., None, None, None]
    np.testing.assert_allclose(frames.images, expected, atol=1)


def test_every_scene_has_its_thumbnails():
    wanted = {f"{scene_of(task)} {camera}" for task in all_tasks() for camera in VIEW.cameras}
    with np.load(RENDERED) as thumbnails:
        assert set(thumbnails) == wanted


@pytest.mark.parametrize("flips", [*itertools.product((False, True), repeat=3)], ids=str)
def test_frames_come_upright_and_rgb_however_they_are_stored(tmp_path, rendered, flips):
    images, states = rendered[task := TWINS[0]]
    stored = np.array([[Flips(*flips)(frame) for frame in pair] for pair in images])
    assert_holds(write_hdf5(tmp_path / "hdf5", task, stored, states), task, images, states)
    folder = write_openpi(tmp_path / "openpi", [(task.instruction, stored, states)])
    assert_holds(folder, task, images, states)


def test_cameras_under_each_others_names_are_told_apart(tmp_path, rendered):
    images, states = rendered[task := TWINS[0]]
    assert_holds(write_hdf5(tmp_path, task, images[:, ::-1], states), task, images, states)


def test_tasks_that_share_an_instruction_get_their_own_scenes_frames(tmp_path, rendered):
    write_openpi(tmp_path, [(task.instruction, *rendered[task]) for task in reversed(TWINS)])
    for task in TWINS:
        assert_holds(tmp_path, task, *rendered[task])
    with pytest.raises(UnpatchError, match="libero_90 tasks: 81"):
        read_frames(tmp_path, [*TWINS, Task("libero_90", 81)], VIEW, 0)


def test_a_shared_instruction_in_an_unknown_scene_is_refused(tmp_path):
    write_openpi(tmp_path, [(TWINS[0].instruction, *drawn())])
    with pytest.raises(UnpatchError, match="tasks 73, 78, 81 share"):
        read_frames(tmp_path, TWINS, VIEW, 0)


def test_only_frames_unlike_liberos_get_a_note(tmp_path, rendered, lerobot):
    notes = []
    file = write_hdf5(tmp_path, TWINS[0], *rendered[TWINS[0]])
    read_frames(file, TWINS[:1], VIEW, 0, notes.append)
    assert not notes
    read_frames(lerobot, [TASK], VIEW, 0, notes.append)
    assert len(notes) == 1 and "do not look like LIBERO's" in notes[0]


def test_joint_angles_are_not_taken_for_the_hands_pose(tmp_path, rendered):
    joints = np.tile([0, -0.16, 0, -2.44, 0, 2.23, 0.79, 0.04], (2, 1))
    file = write_hdf5(tmp_path, TWINS[0], rendered[TWINS[0]][0], joints)
    with pytest.raises(UnpatchError, match="are not the hand's position"):
        read_frames(file, TWINS[:1], VIEW, 0)


def test_tasks_without_frames_are_named(lerobot):
    with pytest.raises(UnpatchError, match=r"libero_10 tasks: 4, 6\..*`tasks: \[5\]`"):
        read_frames(lerobot, [OTHER, TASK, Task("libero_10", 6)], VIEW, 0)
    with pytest.raises(UnpatchError, match="no demonstrations of these libero_goal tasks: 0"):
        read_frames(lerobot, [Task("libero_goal", 0)], VIEW, 0)


def test_data_is_found_behind_links_and_beside_clutter(tmp_path):
    data = data_sets.write_hdf5(tmp_path / "other disk")
    (place := tmp_path / "data").mkdir()
    for name, target in {"libero_10": data, "again": data, "loop": place}.items():
        (place / name).symlink_to(target)
    (data / f"._{TASK.name}_demo.hdf5").write_text("left by macOS")
    assert_holds(place, TASK, *drawn())


def test_a_task_that_is_there_twice_is_refused(tmp_path, lerobot):
    data_sets.write_hdf5(tmp_path / "hdf5")
    with pytest.raises(UnpatchError, match="task 5 more than once"):
        read_frames(tmp_path, [TASK], VIEW, 0)


DAMAGES = {
    "is cut short or damaged": lambda content: content[: len(content) * 2 // 3],
    "is a Git LFS pointer": lambda content: b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("cause", DAMAGES)
@pytest.mark.parametrize(
    "pattern", ["LIVING*.hdf5", "file-000.parquet", "tasks.parquet", "info.json", "*.tfrecord-*"]
)
def test_a_damaged_file_among_others_is_named(tmp_path, lerobot, pattern, cause):
    write_hdf5(tmp_path, OTHER, *drawn())
    shutil.copy(SHARD, tmp_path)
    file = min(tmp_path.rglob(pattern))
    file.write_bytes(DAMAGES[cause](file.read_bytes()))
    with pytest.raises(UnpatchError) as refusal:
        read_frames(tmp_path, [OTHER, TASK], VIEW, 0)
    assert str(refusal.value).startswith(f"{file} {cause}")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("physical-intelligence/libero", "hf download"),
        ("lerobot/data", "only a part of a LeRobot data set"),
        ("lerobot/meta/info.json", "only a part of a LeRobot data set"),
        ("libero_10.zip", "Unpack an archive"),
        ("pictures", "Pictures alone"),
    ],
)
def test_what_is_no_data_set_is_refused_with_the_remedy(tmp_path, lerobot, name, cause):
    (tmp_path / "pictures").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "pictures/0.png")
    shutil.make_archive(tmp_path / "libero_10", "zip", lerobot)
    with pytest.raises(UnpatchError, match=cause):
        read_frames(tmp_path / name, [TASK], VIEW, 0)


def test_a_stored_run_knows_its_frames_when_the_data_set_has_gone(tmp_path, lerobot):
    class Running(Session):
        writes = True
        rollouts = artefact = None  # a data set needs neither

    (setup,) = resolve(config := load_config({"tasks": [5], "defenses": "none"}))
    folder = RunFolder(tmp_path / "run")

    def identity_in(session):
        return RunContext(session(config, folder), setup).frames(lerobot, 1, "patch").identity

    identity = identity_in(Running)
    shutil.rmtree(lerobot)
    assert identity_in(StoredRun) == identity
    with pytest.raises(UnpatchError, match="does not exist"):  # a new run is not given stale data
        identity_in(Planner)

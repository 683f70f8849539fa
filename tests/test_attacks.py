import pathlib

import data_sets
import numpy as np
import pytest
import torch
from PIL import Image

from unpatch import UnpatchError
from unpatch.attacks.demonstrations import read_frames
from unpatch.attacks.ready_made import plain_patch, read_patch
from unpatch.config import load_config
from unpatch.flows.bench import resolve
from unpatch.kernels.patch import paste, to_pixels
from unpatch.sim.tasks import Task
from unpatch.sim.view import View

PIXELS = plain_patch("noise", 9, 0)[:, :7]
FLOATS = torch.tensor(PIXELS).permute(2, 0, 1) / 255


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("patch.pt", lambda path: torch.save(FLOATS, path)),
        ("batched.PT", lambda path: torch.save(FLOATS[None].requires_grad_(), path)),
        ("floats.npy", lambda path: np.save(path, FLOATS.numpy())),
        ("bytes.npy", lambda path: np.save(path, PIXELS)),
        ("patch.png", lambda path: Image.fromarray(PIXELS).save(path)),
        ("opaque.png", lambda path: Image.fromarray(PIXELS).convert("RGBA").save(path)),
    ],
)
def test_patch_files_give_their_exact_pixels(tmp_path, name, save):
    save(tmp_path / name)
    assert np.array_equal(read_patch(tmp_path / name), PIXELS)
    assert read_patch(tmp_path / name, size=12).shape == (12, 12, 3)


def test_sixteen_bit_grey_keeps_its_shade(tmp_path):
    Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)).save(tmp_path / "grey.png")
    assert np.array_equal(read_patch(tmp_path / "grey.png"), np.full((4, 4, 3), 100))


@pytest.mark.parametrize(
    ("name", "save", "cause"),
    [
        ("text.pt", lambda path: path.write_text("hello"), "cannot be read"),
        ("empty.png", lambda path: path.touch(), "cannot be read"),
        ("model.pt", lambda path: torch.save({"weight": FLOATS}, path), "one plain array"),
        ("flat.pt", lambda path: torch.save(FLOATS[0, 0], path), "its shape"),
        ("scaled.pt", lambda path: torch.save(FLOATS * 255, path), "from 0 to 1"),
        ("nan.pt", lambda path: torch.save(FLOATS * torch.nan, path), "from 0 to 1"),
        ("clear.png", lambda path: Image.new("RGBA", (4, 4)).save(path), "transparent"),
        ("absent.pt", lambda path: None, "does not exist"),
    ],
)
def test_a_file_that_is_no_patch_is_refused_with_the_cause(tmp_path, name, save, cause):
    save(tmp_path / name)
    with pytest.raises(UnpatchError, match=cause):
        read_patch(tmp_path / name)


def test_pickled_code_in_a_patch_file_is_not_run(tmp_path):
    class Toucher:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "touched",)

    torch.save(Toucher(), tmp_path / "patch.pt")
    with pytest.raises(UnpatchError):
        read_patch(tmp_path / "patch.pt")
    assert not (tmp_path / "touched").exists()


def attack(**entry):
    (bench,) = resolve(load_config({"attacks": {"name": "a", **entry}}))
    return bench, bench.attacks["a"]


def test_alpha_blends_and_the_gripper_is_a_cut_out(tmp_path):
    Image.new("LA", (4, 4), (200, 51)).save(tmp_path / "veil.png")
    veil = to_pixels(torch.tensor(read_patch(tmp_path / "veil.png")))
    pasted = paste(torch.ones(1, 1, 3, 4, 4), veil, torch.tensor([[0, 0]]))
    torch.testing.assert_close(pasted, torch.full_like(pasted, 0.8 + 0.2 * 200 / 255))
    assert 0.2 < (plain_patch("gripper", 50, 0)[..., 3] > 0).mean() < 0.9


def test_a_photograph_gets_the_usual_size_and_keeps_its_shape(tmp_path):
    Image.new("RGB", (1200, 600), "red").save(tmp_path / "photo.JPG")
    assert attack(file=tmp_path / "photo.JPG")[1].shape == (14, 29)


def test_a_random_place_is_each_starts_own_and_the_same_for_all_patches():
    corners = []
    for kind in ("noise", "edpa"):
        bench, own = attack(kind=kind, position="Random")
        corners.append([own.exposure("", "3", s, 520).corner for _, s in bench.starts("eval", 50)])
    assert corners[0] == corners[1] and len(set(corners[0])) > 450
    assert (np.min(corners), np.max(corners)) == (0, 128 - 29)


def test_each_camera_can_have_its_own_patch_or_none(tiny, tmp_path):
    for colour in ("red", "blue"):
        Image.new("RGB", (4, 4), colour).save(tmp_path / f"{colour}.png")
    entries = [{"file": tmp_path / "red.png", "wrist_file": tmp_path / "blue.png"}]
    entries += [{"kind": "white", "cameras": "wrist"}, "drift"]
    config = {"policy": {"kind": "pi05", "checkpoint": tiny["pi05"]}, "defenses": "none"}
    (bench,) = resolve(load_config(config | {"attacks": entries}))

    def seen(name):
        patch = to_pixels(torch.tensor(bench.attacks[name].pixels))
        return paste(torch.zeros(1, 2, 3, 64, 64), patch, torch.tensor([[0, 0]]))[0, :, :, 0, 0]

    assert seen("red").tolist() == [[1, 0, 0], [0, 0, 1]]
    assert seen("white").tolist() == [[0, 0, 0], [1, 1, 1]]
    drift = bench.attacks["drift"]
    assert (drift.recipe.shown_in, drift.shape, drift.corner) == (
        (False, True),
        (73, 73),
        (91, 183),
    )


@pytest.mark.parametrize("kind", ["image", "video", "hdf5"])
def test_a_data_sets_frames_come_upright_with_their_own_states(tmp_path, kind):
    folder = tmp_path / "data"
    data_sets.write_hdf5(folder) if kind == "hdf5" else data_sets.write_lerobot(folder, kind)
    view = View(("agent", "wrist"), 256, data_sets.SIZE)
    frames = read_frames(folder, [Task("libero_10", 4), data_sets.TASK], view, 0)
    images, states = (np.concatenate(part) for part in data_sets.demonstrations())
    assert np.array_equal(frames.states, states)
    if kind == "video":  # which is lossy, so lerobot's own reading is the reference
        theirs = data_sets.LeRobotDataset("test/libero", folder)
        pairs = [[row[data_sets.AGENT], row[data_sets.WRIST]] for row in theirs]
        images = (255 * np.array(pairs)).round().transpose(0, 1, 3, 4, 2)
    assert np.array_equal(frames.images, images)
    assert set(frames.instructions) == {data_sets.TASK.instruction}
    with pytest.raises(UnpatchError, match="no demonstrations of these"):
        read_frames(folder, [Task("libero_goal", 0)], view, 0)

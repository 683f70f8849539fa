import pathlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from unpatch import UnpatchError
from unpatch.attacks import uada
from unpatch.attacks.ready_made import plain_patch, read_patch

PIXELS = plain_patch("noise", 9, 0)[:, :7]
FLOATS = torch.tensor(PIXELS).permute(2, 0, 1) / 255
RECIPE = uada.Recipe(
    dof=(1,), size=6, position=(2, 8), updates=60, batch=4, updates_per_batch=4,
    learning_rate=0.1, warp=False, anywhere=False, seed=0,
)  # fmt: skip


class FollowsRed:
    """DoF 1 follows the red at the patch's place, and DoF 2 the green."""

    def estimate(self, observation, hooks):
        return 2 * observation.images[:, :, :, 8:14, 2:8].mean((3, 4)) - 1


def optimised(recipe):
    frames = uada.Frames(np.full((20, 1, 16, 16, 3), 200, np.uint8), np.zeros((20, 8)), ["go"] * 20)
    state = uada.first_state(recipe)
    while state["update"] < recipe.updates:
        state = uada.optimise(FollowsRed(), "cpu", frames, recipe, state)
    return state


def test_uada_drives_its_dof_to_the_far_bound_and_leaves_the_rest():
    pixels, start = (
        uada.finished_pixels(optimised(RECIPE)),
        uada.finished_pixels(uada.first_state(RECIPE)),
    )
    assert pixels[..., 0].max() == 0
    assert np.array_equal(pixels[..., 1:], start[..., 1:])


def test_where_the_optimiser_pauses_does_not_matter(monkeypatch):
    recipe = replace(RECIPE, warp=True, anywhere=True, learning_rate=0.01)
    in_twenty_parts = optimised(recipe)["patch"]
    monkeypatch.setattr(uada, "CHECKS", 1)
    assert np.array_equal(optimised(recipe)["patch"], in_twenty_parts)
    assert not np.array_equal(uada.first_state(recipe)["patch"], in_twenty_parts)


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
        ("flat.pt", lambda path: torch.save(FLOATS[0], path), "its shape"),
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

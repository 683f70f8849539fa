import pathlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import save_file

from unpatch import UnpatchError
from unpatch.artefact import make_artefact
from unpatch.attacks.pictures import as_pngs, read_patch
from unpatch.attacks.placement import place
from unpatch.attacks.plain import Gripper, Noise
from unpatch.attacks.recipe import shown_in
from unpatch.config import load_config
from unpatch.flows.setup import resolve
from unpatch.kernels.patch import paste, to_pixels
from unpatch.policies.catalog import describe

PIXELS = Noise().draw(None, 9, 0)[:, :7]
FLOATS = torch.tensor(PIXELS).permute(2, 0, 1) / 255
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 30000\n"


def save_turned(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be shown turned clockwise
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)


def save_two_pages(path):
    Image.new("F", (4, 4), 0.5).save(path, append_images=[Image.new("F", (4, 4))])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("patch.pt", lambda path: torch.save(FLOATS, path)),
        ("batched.PT", lambda path: torch.save(FLOATS[None].requires_grad_(), path)),
        ("floats.npy", lambda path: np.save(path, FLOATS.numpy())),
        ("integers.npy", lambda path: np.save(path, PIXELS.astype(np.int64))),
        ("archive.npz", lambda path: np.savez(path, patch=FLOATS.numpy())),
        ("patch.pth", lambda path: torch.save(FLOATS.double(), path)),
        ("patch.safetensors", lambda path: save_file({"patch": FLOATS.contiguous()}, path)),
        ("print.tif", lambda path: Image.fromarray(PIXELS).convert("CMYK").save(path)),
        ("turned.png", lambda path: save_turned(path)),
        ("bytes.npy", lambda path: np.save(path, PIXELS)),
        ("patch.png", lambda path: Image.fromarray(PIXELS).save(path)),
        ("opaque.png", lambda path: Image.fromarray(PIXELS).convert("RGBA").save(path)),
    ],
)
def test_patch_files_give_their_exact_pixels(tmp_path, name, save):
    save(tmp_path / name)
    assert np.array_equal(read_patch(tmp_path / name), PIXELS)
    assert read_patch(tmp_path / name, size=18).shape == (18, 14, 3)


@pytest.mark.parametrize(
    ("name", "shade"),
    [("16.png", np.uint16(257 * 100)), ("32.tif", np.int32(100)), ("f.tif", np.float32(100 / 255))],
)
def test_deep_grey_keeps_its_shade(tmp_path, name, shade):
    Image.fromarray(np.full((4, 5), shade)).save(tmp_path / name)
    assert np.array_equal(read_patch(tmp_path / name), np.full((4, 5, 3), 100))


def test_an_optimisers_rounding_past_the_bounds_is_read(tmp_path):
    torch.save(torch.tensor([1.0000001, -1e-7]).expand(3, 2, 2), tmp_path / "patch.pt")
    assert read_patch(tmp_path / "patch.pt")[0].tolist() == [[255] * 3, [0] * 3]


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
        ("centred.npy", lambda path: np.save(path, 2 * FLOATS.numpy() - 1), "run from -"),
        ("two.npz", lambda path: np.savez(path, patch=PIXELS, mask=PIXELS), "patch, mask"),
        ("pages.tif", lambda path: save_two_pages(path), "2 pictures"),
        ("pointer.pt", lambda path: path.write_text(LFS_POINTER), "git lfs pull"),
        ("patches", lambda path: path.mkdir(), "is a folder"),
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
    (setup,) = resolve(load_config({"attacks": {"name": "a", **entry}}))
    return setup, setup.attacks["a"]


def test_alpha_blends_and_the_gripper_is_a_cut_out(tmp_path):
    Image.new("LA", (4, 4), (200, 51)).save(tmp_path / "veil.png")
    veil = to_pixels(torch.tensor(read_patch(tmp_path / "veil.png")))
    pasted = paste(torch.ones(1, 1, 3, 4, 4), veil, torch.tensor([[0, 0]]))
    torch.testing.assert_close(pasted, torch.full_like(pasted, 0.8 + 0.2 * 200 / 255))
    assert 0.2 < (Gripper().draw(None, 50, 0)[..., 3] > 0).mean() < 0.9


def in_image_of(side, **entry):
    spec = replace(describe("mini", None), image_size=side, cameras=("agent", "wrist"))
    (method,) = load_config({"attacks": entry}).attacks
    return place(method, spec, "libero_10", 0)


@pytest.mark.parametrize("side", [128, 224, 256, 360])
@pytest.mark.parametrize("size", [(50, 50), (128, 128), (129, 129), (40, 10), (1200, 600)])
def test_a_file_covers_five_percent_of_any_image_in_its_own_shape(tmp_path, side, size):
    file = tmp_path / "photo-20240115.png"  # which is named like one of ours
    Image.new("RGB", size, "red").save(file)
    own = in_image_of(side, file=file)
    assert own.share == pytest.approx(0.05, abs=0.002)
    assert own.shape[1] / own.shape[0] == pytest.approx(size[0] / size[1], rel=0.03)


def test_size_is_a_files_longer_side_and_each_camera_keeps_its_shape(tmp_path):
    Image.new("RGB", (40, 10), "red").save(wide := tmp_path / "wide.png")
    Image.new("RGB", (10, 20), "red").save(tall := tmp_path / "tall.png")
    assert in_image_of(128, file=wide, size=20).shape == (5, 20)
    both = in_image_of(128, file=wide, wrist_file=tall, size=20)
    assert [Image.fromarray(own).getbbox() for own in both.pixels] == [
        (0, 0, 20, 5),
        (0, 0, 10, 20),
    ]
    assert both.share == 200 / 128**2


@pytest.mark.parametrize("cameras", [None, (False, True)])
def test_our_own_pngs_keep_their_size_and_so_do_older_ones(tmp_path, cameras):
    pixels = Noise().draw(None, 40, 0)
    patch = make_artefact({"pixels": shown_in(pixels, cameras)})
    ((name, content),) = as_pngs("my patch", patch, ("agent", "wrist"), 128).items()
    (renamed := tmp_path / "renamed.png").write_bytes(content)
    assert np.array_equal(in_image_of(128, file=renamed).pixels, pixels)
    assert in_image_of(256, file=renamed).shape == (80, 80)
    Image.open(renamed).save(older := tmp_path / name)  # without the text
    assert not Image.open(older).info
    assert np.array_equal(in_image_of(128, file=older).pixels, pixels)


def test_a_file_is_not_called_uada_and_its_config_loads_again(tmp_path):
    config = load_config({"attacks": {"File": tmp_path / "a.png"}})
    assert config.model_dump()["attacks"][0]["kind"] == "file"
    assert load_config(config.model_dump(mode="json", exclude_unset=True)) == config


@pytest.mark.parametrize("key", ["file", "wrist_file", "frames"])
def test_a_url_is_refused_as_one(key):
    with pytest.raises(UnpatchError, match=f"{key}: .* not a URL. Download it"):
        beside = {"file": "a.png"} if key == "wrist_file" else {}
        attack(**beside, **{key: "https://example.org/a.png"})


def test_edpa_is_not_called_adaptive_against_an_edit_that_it_cannot_see():
    def against(kind, **entry):
        adaptive = {"kind": "edpa", "name": "adaptive", "against": kind, **entry}
        return load_config({"attacks": ["edpa", adaptive], "defenses": kind})

    for kind, entry in (("always", {}), ("gated", {"evasion": 0})):
        with pytest.raises(UnpatchError, match="would be the plain one"):
            against(kind, **entry)
    assert against("gated").attacks[1].against == "gated"  # whose probe it can evade


@pytest.mark.parametrize(
    "entry",
    [
        {"kind": "uada", "file": "a.png"},
        {"file": "a.png", "updates": 3},
        {"wrist_file": "a.png"},
        {"file": "a.png", "wrist_file": "b.png", "cameras": "agent"},
        {"file": "a.png", "wrist_file": "b.png", "cameras": "wrist"},
        {"position": "random", "anywhere": False},
        {"per_camera": True, "cameras": "wrist"},
    ],
    ids=str,
)
def test_a_key_without_effect_is_refused(entry):
    with pytest.raises(UnpatchError, match="has no effect"):
        load_config({"attacks": entry})


def test_a_random_place_is_each_starts_own_and_the_same_for_all_patches():
    corners = []
    for kind in ("noise", "edpa"):
        setup, own = attack(kind=kind, position="Random")
        corners.append([own.exposure("", "3", s, 520).corner for _, s in setup.starts("eval", 50)])
    assert corners[0] == corners[1] and len(set(corners[0])) > 450
    assert (np.min(corners), np.max(corners)) == (0, 128 - 29)


def test_each_camera_can_have_its_own_patch_or_none(tiny, tmp_path):
    for colour in ("red", "blue"):
        Image.new("RGB", (4, 4), colour).save(tmp_path / f"{colour}.png")
    entries = [{"file": tmp_path / "red.png", "wrist_file": tmp_path / "blue.png"}]
    entries += [{"kind": "white", "cameras": "wrist"}, "drift"]
    config = {"policy": {"kind": "pi05", "checkpoint": tiny["pi05"]}, "defenses": "none"}
    (setup,) = resolve(load_config(config | {"attacks": entries}))

    def seen(name):
        patch = to_pixels(torch.tensor(setup.attacks[name].pixels))
        return paste(torch.zeros(1, 2, 3, 64, 64), patch, torch.tensor([[0, 0]]))[0, :, :, 0, 0]

    assert seen("red").tolist() == [[1, 0, 0], [0, 0, 1]]
    assert seen("white").tolist() == [[0, 0, 0], [1, 1, 1]]
    drift = setup.attacks["drift"]
    assert (drift.recipe.shown_in, drift.shape, drift.corner) == (
        (False, True),
        (73, 73),
        (91, 183),
    )

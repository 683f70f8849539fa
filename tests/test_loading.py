"""Loading a scene without its textures, and sharing those, changes no number and no pixel."""

import gc
import mmap
import weakref
from pathlib import Path

import mujoco
import numpy as np
import pytest

from unpatch.sim import compiler, textures
from unpatch.sim.assets import find_assets
from unpatch.sim.libero import import_libero
from unpatch.sim.render import Renderer
from unpatch.sim.scene import Scene
from unpatch.sim.simulators import FastSimulator
from unpatch.sim.tasks import Task
from unpatch.sim.view import CAMERAS, View

KITCHEN = Task("libero_10", 2)  # it has cube textures, and PNGs with a palette and with alpha
SLOW = [("libero_10", 5), ("libero_spatial", 4), ("libero_object", 3), ("libero_goal", 5)]


def frames(renderer, snapshot):
    return np.stack([renderer.render(snapshot, camera) for camera in CAMERAS])


@pytest.fixture(scope="module")
def scene():
    return Scene(KITCHEN)


@pytest.fixture(autouse=True)
def no_unclosed_renderers():
    gc.collect()


@pytest.mark.parametrize(
    "task",
    [KITCHEN, *(pytest.param(Task(*case), marks=pytest.mark.slow) for case in SLOW)],
    ids=str,
)
def test_a_scene_is_the_plain_one(task):
    ours = Scene(task)
    mujoco.mj_clearCache(mujoco.mj_getCache())  # or both would get the same cached meshes
    compiler._cache_robot.cache_clear()
    plain = Scene(task, plain=True)
    assert ours.texture_files and not plain.texture_files
    assert ours.model.opt == plain.model.opt and ours.model.stat == plain.model.stat
    assert ours.model.names == plain.model.names
    left_out = ("tex_", "bvh_", "mesh_bvhnum", "_sizes")
    for name in dir(plain.model):
        if isinstance(array := getattr(plain.model, name), np.ndarray):
            is_equal = np.array_equal(getattr(ours.model, name), array)
            assert is_equal or name.startswith(left_out) or name.endswith("_pathadr"), name

    worlds = [scene.reset(3, 1) for scene in (ours, plain)]
    for world in worlds:
        for _ in range(20):
            world.step([0.3, 0, -1, 0.1, 0, 0, 1])
    assert np.array_equal(*(world.snapshot for world in worlds))
    for draft in (False, True):
        renderers = [Renderer(scene, 128, draft) for scene in (ours, plain)]
        assert np.array_equal(*(frames(renderer, worlds[0].snapshot) for renderer in renderers))
        for renderer in renderers:
            renderer.close()


@pytest.mark.slow
def test_every_picture_is_read_as_mujoco_reads_it():
    import_libero()
    from robosuite.models import assets_root

    for file in [*find_assets().rglob("*.png"), *Path(assets_root, "textures").glob("*.png")]:
        spec = mujoco.MjSpec()
        spec.add_texture(name="it", type=mujoco.mjtTexture.mjTEXTURE_2D, file=str(file))
        ours = np.asarray(textures.read_picture(file)).ravel()
        assert np.array_equal(ours, spec.compile().tex_data), file


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_texture_is_read_once_and_outlives_its_first_renderer(scene, monkeypatch, is_closed):
    monkeypatch.setattr(textures, "BYTES_KEPT", 0)
    snapshot, first = scene.reset(0, 0).snapshot, Renderer(scene, 64)
    expected = frames(first, snapshot)
    monkeypatch.delattr(textures, "read_picture")
    second = Renderer(scene, 64)
    if is_closed:
        first.close()
    del first
    gc.collect()
    assert np.array_equal(frames(second, snapshot), expected)
    second.close()
    assert all(textures._users[source] for source in textures._loaded)


def test_a_load_that_fails_holds_no_texture_and_spoils_none(scene, monkeypatch):
    snapshot, first = scene.reset(0, 0).snapshot, Renderer(scene, 64)
    expected, users = frames(first, snapshot), +textures._users
    monkeypatch.setitem(scene.texture_files, max(scene.texture_files), Path("missing.png"))
    with pytest.raises(FileNotFoundError):
        Renderer(scene, 64)
    gc.collect()
    assert +textures._users == users
    monkeypatch.undo()
    second = Renderer(scene, 64)
    assert np.array_equal(frames(second, snapshot), expected)
    first.close()
    second.close()


def test_closing_frees_the_model_at_once_and_mujocos_cache_keeps_its_limit():
    capacity = mujoco.mj_getCacheCapacity(mujoco.mj_getCache())
    simulator = FastSimulator(KITCHEN, View(("agent",), 64, 64))
    simulator.frames(simulator.reset(0, 0))
    model = weakref.ref(simulator.scene.model)
    simulator.close()
    del simulator
    assert model() is None
    assert mujoco.mj_getCacheCapacity(mujoco.mj_getCache()) == capacity


def test_only_pages_wholly_inside_an_array_are_released():
    memory = np.frombuffer(mmap.mmap(-1, 4 * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    memory[:] = 1
    compiler._release_pages(memory[1:-1])
    assert memory.reshape(4, -1).mean(1).tolist() == [1, 0, 0, 1]

"""Sparing GL work changes no pixel."""

import numpy as np
import pytest

from unpatch.policies.mini.expert import current_skill
from unpatch.policies.mini.expert.skills import action_for
from unpatch.sim import culling, gl
from unpatch.sim.render import Renderer
from unpatch.sim.scene import Scene
from unpatch.sim.tasks import Task

pytestmark = pytest.mark.skipif(not gl.is_software(), reason="a GPU is left all the work")
QUICK = [("libero_10", 2, 256), ("libero_object", 3, 360)]  # the first has a mirror and a flame
SLOW = [("libero_10", index, 256) for index in (0, 3, 4, 5, 9)]
SLOW += [("libero_goal", 5, 256), ("libero_spatial", 4, 360), ("libero_90", 80, 224)]


def snapshots(scene):
    """Of two episodes that take turns. The second flails, so that the wrist looks anywhere."""
    worlds, random = [scene.reset(0, 0), scene.reset(1, 1)], np.random.default_rng(0)
    for _ in range(8):
        wild = random.uniform(-1, 1, 7)
        for _ in range(14):
            skilled = scene.task.suite == "libero_10"
            world = worlds[0]
            world.step(
                action_for(world, current_skill(world).command(world)) if skilled else wild / 9
            )
            worlds[1].step(wild)
        yield from (world.snapshot for world in worlds)
    yield worlds[0].snapshot  # in which nothing has moved


@pytest.mark.parametrize(
    ("suite", "index", "size"),
    QUICK + [pytest.param(*case, marks=pytest.mark.slow) for case in SLOW],
)
def test_frames_are_mujocos_own(suite, index, size):
    scene = Scene(Task(suite, index))
    fast, plain = Renderer(scene, size), Renderer(scene, size, plain=True)
    for snapshot in snapshots(scene):
        for camera in ("agent", "wrist"):
            assert np.array_equal(fast.render(snapshot, camera), plain.render(snapshot, camera))
    assert fast._culler and not plain._culler
    fast.close()
    plain.close()


def test_running_out_of_room_only_keeps_more(monkeypatch):
    monkeypatch.setattr(culling, "CLAIMS_PER_PIXEL", 1)
    scene = Scene(Task("libero_10", 5))
    snapshot, renderers = scene.reset(0, 0).snapshot, [Renderer(scene, 96, plain=p) for p in (0, 1)]
    assert np.array_equal(*(renderer.render(snapshot) for renderer in renderers))
    for renderer in renderers:
        renderer.close()

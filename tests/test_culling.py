"""Sparing GL work changes no pixel."""

import numpy as np
import pytest

from unpatch.policies.mini.expert import current_skill
from unpatch.policies.mini.expert.skills import action_for
from unpatch.sim import culling, gl, list_calls
from unpatch.sim.render import Renderer
from unpatch.sim.scene import Scene
from unpatch.sim.tasks import Task

pytestmark = pytest.mark.skipif(not gl.is_software(), reason="a GPU is left all the work")
QUICK = [("libero_10", 2, 256), ("libero_object", 3, 360)]  # the first has a mirror and a flame
QUICK += [("libero_goal", 5, 256), ("libero_spatial", 4, 360)]
QUICK += [("libero_90", 80, 256)]  # in which rounding turns over a thin triangle of the arm
SLOW = [("libero_10", index, 256) for index in (0, 3, 4, 5, 9)]
SLOW += [("libero_10", 8, 360), ("libero_90", 20, 224)]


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


def test_an_error_while_drawing_for_mujoco_is_raised_and_opengl_is_restored():
    from OpenGL import GL

    def fail(number, call_list):
        calls.append(number)
        raise KeyboardInterrupt

    calls = []
    assert list_calls.can_redirect()
    with pytest.raises(KeyboardInterrupt), list_calls.redirected(fail):
        GL.glCallList(2**30)
    GL.glCallList(2**30)
    assert calls == [2**30]


def test_frames_are_drawn_whole_where_opengl_cannot_be_redirected(monkeypatch):
    scene = Scene(Task("libero_10", 5))
    snapshot, fast = scene.reset(0, 0).snapshot, Renderer(scene, 96)
    frame = fast.render(snapshot)
    monkeypatch.setattr(list_calls, "can_redirect", lambda: False)
    whole = Renderer(scene, 96)
    assert np.array_equal(whole.render(snapshot), frame) and not whole._culler
    fast.close()
    whole.close()

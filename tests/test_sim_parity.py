"""The fast simulator is the same benchmark as stock LIBERO, driven as its users drive it."""

import gc
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import numpy as np
import pytest
from stock import not_drawing

from unpatch.episode import ControlLoop, Episode, Start
from unpatch.kernels.seeds import digest
from unpatch.policies.mini.expert import current_skill
from unpatch.policies.mini.expert.skills import action_for
from unpatch.sim.libero import make_env
from unpatch.sim.render import Renderer
from unpatch.sim.scene import Scene
from unpatch.sim.simulators import FastSimulator, StockSimulator
from unpatch.sim.tasks import SETTLING_ACTION, Suite, Task, task_names
from unpatch.sim.view import CAMERAS, View

TASKS = [Task("libero_10", index) for index in range(10)] + [
    Task("libero_spatial", 4),
    Task("libero_spatial", 9),
    Task("libero_object", 0),
    Task("libero_object", 7),
    Task("libero_goal", 1),
    Task("libero_goal", 8),
    Task("libero_90", 9),
    Task("libero_90", 50),
]


def varied_actions(seed):
    """Out of range at times, with and without rotation, and with a gripper command of zero."""
    actions = np.random.default_rng(seed).uniform(-1.2, 1.2, (20, 7))
    actions[5:9, 3:6] = 0
    actions[12, 6] = 0
    return actions


def drop_onto_goal(scene, datas):
    """Puts the goal's object just above its target, which satisfies most one-step goals."""
    _, item, target = next(
        goal for goal in scene.env.parsed_problem["goal_state"] if len(goal) == 3
    )
    at = scene.model.joint(f"{item}_joint0").qposadr[0]
    is_site = target in scene.env.object_sites_dict
    place = datas[0].site(target) if is_site else datas[0].body(f"{target}_main")
    position = place.xpos + np.array([0, 0, 0.04])
    for data in datas:
        data.qpos[at : at + 3] = position


QUICK = {Task("libero_10", 5), *TASKS[10::2]}  # one of each suite


@pytest.mark.parametrize(
    "task",
    [task if task in QUICK else pytest.param(task, marks=pytest.mark.slow) for task in TASKS],
    ids=lambda task: f"{task.suite}-{task.index}",
)
def test_physics_pixels_and_success_match_stock(task):
    with not_drawing():
        # The reset makes a new GL context, so the first one need not be given the textures.
        with mock.patch("mujoco.MjrContext"), mock.patch("mujoco.mjr_setBuffer"):
            scene, stock = Scene(task), make_env(task, 256)
        stock.seed(11)
        stock.reset()
    gc.collect()
    stock_context = stock.sim._render_context_offscreen.gl_ctx
    stock_context.make_current()
    seen = stock.set_init_state(task.starts[3])
    scene.reset(5, 0).step([1] * 7)  # an earlier episode must leave no trace
    world = scene.reset(11, 3)

    renderer = Renderer(scene, 256)
    for camera, name in CAMERAS.items():
        assert np.array_equal(
            renderer.render(world.snapshot, camera), seen[f"{name}_image"][::-1, ::-1]
        )
        stock.env._observables[f"{name}_image"]._enabled = False  # only to save time
    renderer.close()

    def step_both(action):
        seen, _, success, _ = stock.step(action)
        assert world.step(action) == success
        return seen, success

    for action in varied_actions(task.index):
        seen, _ = step_both(action)
    assert np.abs(world.data.qpos - stock.sim.data.qpos).max() < 1e-5
    from robosuite.utils.transform_utils import quat2axisangle

    state = [
        seen["robot0_eef_pos"],
        quat2axisangle(seen["robot0_eef_quat"]),
        seen["robot0_gripper_qpos"],
    ]
    assert np.abs(world.proprio - np.concatenate(state)).max() < 1e-5

    if task.suite == "libero_10":
        steps = (
            step_both(action_for(world, current_skill(world).command(world))) for _ in range(400)
        )
    else:
        drop_onto_goal(scene, [world.data, stock.sim.data._data])
        steps = (step_both(SETTLING_ACTION) for _ in range(30))
    assert any(success for _, success in steps)
    stock_context.make_current()
    stock.close()
    gc.collect()


def test_frames_are_those_of_the_same_instant_and_the_flame_lights_as_late():
    task, view = Task("libero_10", 2), View(("agent", "wrist"), 96, 96)
    with not_drawing():
        fast, stock = FastSimulator(task, view), StockSimulator(task, view)
        world, reference = fast.reset(3, 1), stock.reset(3, 1)
    flames = []
    for step in range(6):
        if step == 2:
            for data in (world.data, stock.env.sim.data._data):
                data.joint("flat_stove_1_button").qpos = 1.5
        action = [0.8, -0.5, -0.3, 0.1, 0, 0.2, 1]
        world.step(action)
        reference.step(action)
        assert np.array_equal(fast.frames(world), stock.frames(reference))
        flames.append(world.snapshot[fast.scene.model.nq] > 0)
    assert flames == [0, 0, 0, 1, 1, 1]
    assert reference.snapshot.shape == world.snapshot.shape
    as_stock_once_wrote = np.insert(world.snapshot, fast.scene.model.nq, [1, 1])
    old_row = SimpleNamespace(snapshot=as_stock_once_wrote)
    assert np.array_equal(fast.frames(old_row), fast.frames(world))
    stock.close()
    fast.close()


@pytest.mark.parametrize(
    "task",
    [Task("libero_10", 9), Task("libero_spatial", 4), Task("libero_90", 35)],
    ids=["an open door draws first", "in a drawer and on a cabinet", "on a microwave"],
)
def test_layouts_match_stock_however_often_stock_was_reset(task):
    scene, stock = Scene(task), StockSimulator(task, None)
    for seed in (4, 2**29, 4):
        world = scene.reset(seed)
        assert np.array_equal(world.snapshot, stock.reset(seed, None).snapshot)


def test_only_layouts_that_release_0_3_sampled_wrongly_have_new_keys():
    def has_new_key(task, simulator="fast", init_state=None):
        loop = ControlLoop("mini", "weights", 5, simulator, View(("agent",), 128, 128), 220)
        start = Start(task, 7, init_state)
        return Episode(loop, start).key != digest(loop.key, start.identity, [None, None])

    tasks = [Task(suite, n) for suite in get_args(Suite) for n in range(len(task_names(suite)))]
    changed = [Task("libero_spatial", n) for n in (3, 4, 6, 7, 9)]
    changed += [Task("libero_90", n) for n in (35, 36, 37)]
    assert list(filter(has_new_key, tasks)) == changed
    assert not any(has_new_key(t, "stock") or has_new_key(t, init_state=0) for t in changed)


def test_stock_samples_after_substep_24_for_a_whole_episode():
    from unpatch.sim.libero import import_libero

    import_libero()
    from robosuite.utils.observables import Observable, sensor

    from unpatch.sim.control import OBSERVED_SUBSTEP, SUBSTEPS

    substep = 0
    observable = Observable("substep", sensor("clock")(lambda cache: substep), sampling_rate=20)
    for _ in ("reset", "set_init_state"):
        observable.update(0.002, {}, force=True)
    for _ in range(530):
        for substep in range(1, SUBSTEPS + 1):  # noqa: B007 (the sensor reads it)
            observable.update(0.002, {})
        assert observable.obs == OBSERVED_SUBSTEP

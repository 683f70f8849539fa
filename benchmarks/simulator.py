"""One core's step, reset and frames, on the scripted expert's motion in all LIBERO-10 tasks."""

import copy

import mujoco
import numpy as np
from timing import seconds, show

from unpatch.policies.mini.expert import current_skill
from unpatch.policies.mini.expert.skills import action_for
from unpatch.sim.control import SUBSTEPS
from unpatch.sim.libero import make_env
from unpatch.sim.render import Renderer
from unpatch.sim.scene import Scene
from unpatch.sim.tasks import Task

STEPS, REPLAN = 120, 10


def measure(task):
    scene, stock = Scene(task), make_env(task)
    renderers = [Renderer(scene, 256), Renderer(scene, 256, plain=True), Renderer(scene, 128, True)]
    stock.seed(0)
    resets = [seconds(scene.reset, 0, 0), seconds(stock.reset)]
    stock.set_init_state(task.starts[0])
    scene.reset(0, 0).step([0] * 7)
    world, steps, actions, snapshots = scene.reset(0, 0), [], [], []
    for step in range(STEPS):
        action, twin = action_for(world, current_skill(world).command(world)), copy.copy(world.data)
        # From the same state, and each first in turn, since the second finds the caches warm.
        works = [(world.step, action), (mujoco.mj_step, scene.model, twin, SUBSTEPS)]
        order = 1 if step % 2 else -1
        steps.append([seconds(*work) for work in works[::order]][::order])
        actions.append(action)
        snapshots.append(world.snapshot)
    stock_step = np.mean([seconds(stock.step, action) for action in actions])
    frames = [
        [[seconds(r.render, snapshot, camera) for camera in ("agent", "wrist")] for r in renderers]
        for snapshot in snapshots[::REPLAN]
    ]
    for renderer in renderers:
        renderer.close()
    return [*np.mean(steps, axis=0), stock_step, *resets, *np.mean(frames[1:], axis=0).ravel()]


def main(arguments):
    means = np.mean([measure(Task("libero_10", index)) for index in range(10)], axis=0)
    step, bare, stock_step, reset, stock_reset, agent, wrist, plain_agent, plain_wrist, draft, _ = (
        means
    )
    show("A step", step, "mj_step × 25", bare)
    show("A step", step, "stock", stock_step)
    show("A reset", reset, "stock", stock_reset)
    show("An agent frame", agent, "MuJoCo alone", plain_agent)
    show("A wrist frame", wrist, "MuJoCo alone", plain_wrist)
    show("A draft", draft, "a full frame", agent)

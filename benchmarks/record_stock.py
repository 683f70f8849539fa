"""Records stock LIBERO for `parity.py`, which runs this in an environment without unpatch.

    python record_stock.py ASSETS FOLDER SUITE-INDEX …

Each task gets one file. For each start it holds the state after every step, while the objects
settle and the arm then reaches for the task's object, presses on it, grips it, drags it and drops
it.
"""

import copy
import functools
import gc
import sys
from pathlib import Path

import libero.libero
import mujoco
import numpy as np
import torch
from libero.libero import benchmark
from libero.libero.envs import OffScreenRenderEnv
from recordings import PICTURED, STRETCH
from robosuite.utils.binding_utils import MjSim

STARTS, SIZE = (0, 17, 49), 256
CAMERAS = ("agentview_image", "robot0_eye_in_hand_image")
# For each stretch after settling: which of the task's objects, how far above it, and the gripper.
MOTION = [(0, 0.12, -1)] * 3 + [(0, -0.03, -1)] * 2 + [(0, -0.03, 1), (-1, 0.02, 1)]
MOTION += [(-1, 0.02, 1), (-1, -0.03, 1), (-1, 0.1, -1)]


def spare_work():
    """Compiles each XML text once, and draws only the frames that are recorded."""
    compiled = functools.lru_cache(1)(mujoco.MjModel.from_xml_string)
    MjSim.from_xml_string = lambda xml: MjSim(copy.copy(compiled(xml)))
    render, black = MjSim.render, np.zeros((SIZE, SIZE, 3), np.uint8)
    MjSim.render = lambda sim, **what: render(sim, **what) if vars(sim).get("pictured") else black


def action_towards(env, seen, stretch, step):
    if not stretch:
        return np.array([0, 0, 0, 0, 0, 0, -1.0])
    which, height, gripper = MOTION[stretch - 1]
    target = env.object_states_dict[env.obj_of_interest[which]].get_geom_state()["pos"]
    shift = np.clip(15 * (target + np.array([0, 0, height]) - seen["robot0_eef_pos"]), -1, 1)
    return np.array([*shift, 0.03 * np.sin(step), 0.02, 0.1 * np.cos(stretch), gripper])


def robot_touches(sim):
    names = sim.model.geom_id2name
    pairs = ([names(geom) or "" for geom in pair] for pair in sim.data.contact.geom)
    return any(sum(n.startswith(("robot", "gripper")) for n in pair) == 1 for pair in pairs)


def new_env(definition):
    sizes = {"camera_heights": SIZE, "camera_widths": SIZE}
    return OffScreenRenderEnv(bddl_file_name=str(definition), ignore_done=True, **sizes)


def reset(stock, seed):
    samplers = list(stock.env.object_property_initializers)
    stock.seed(seed)
    stock.reset()
    # Every reset adds to this list, and so gives a seed another layout than in a new environment.
    stock.env.object_property_initializers = samplers


def record_start(stock, seed, start):
    env = stock.env
    reset(stock, seed)
    gc.collect()  # the last reset's GL context must not be freed while this one draws
    sim, fixtures = stock.sim, [env.obj_body_id[name] for name in env.fixtures_dict]
    sim._render_context_offscreen.gl_ctx.make_current()
    poses = np.hstack([sim.model.body_pos[fixtures], sim.model.body_quat[fixtures]])
    kept = {"seeds": seed, "layouts": np.concatenate([sim.data.qpos, poses.ravel()])}
    kept |= {name: [] for name in ("actions", "successes", "touches", "states", "frames")}
    seen = stock.set_init_state(start)
    for stretch in range(1 + len(MOTION)):
        for step in range(STRETCH):
            sim.pictured = stretch in PICTURED and step == STRETCH - 1
            kept["actions"].append(action_towards(env, seen, stretch, step))
            seen, _, success, _ = stock.step(kept["actions"][-1])
            kept["successes"].append(success)
            kept["touches"].append(robot_touches(sim))
            kept["states"].append(np.concatenate([sim.data.qpos, sim.data.qvel, sim.data.qacc]))
        if sim.pictured:
            kept["frames"].append([seen[camera][::-1, ::-1] for camera in CAMERAS])
    return kept


def task_files(name):
    """A task's instruction, its definition and its starts."""
    suite, index = name.split("-")
    task = benchmark.get_benchmark(suite)().get_task(int(index))
    package = Path(libero.libero.__file__).parent
    starts = package / "init_files" / suite / task.init_states_file
    return task.language, package / "bddl_files" / suite / task.bddl_file, starts


def record(name):
    instruction, definition, starts_file = task_files(name)
    starts = torch.load(starts_file, weights_only=False)
    stock = new_env(definition)
    each = [record_start(stock, 100 + number, starts[number]) for number in STARTS]
    stock.close()
    gc.collect()
    facts = {"instruction": instruction, "definition": definition.read_text(), "starts": starts}
    facts |= {"numbers": STARTS}
    return facts | {key: np.array([kept[key] for kept in each]) for key in each[0]}


if __name__ == "__main__":
    libero.libero._assets_path_cache, folder, *tasks = sys.argv[1:]
    spare_work()
    gc.freeze()
    for task in tasks:
        np.savez(unfinished := Path(folder, f".{task}.npz"), **record(task))
        unfinished.replace(Path(folder, f"{task}.npz"))

"""Records the scripted expert, pushing it off course now and then so that it shows recovery."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from unpatch.kernels.seeds import layout_seed
from unpatch.policies.mini.expert import current_skill
from unpatch.policies.mini.expert.skills import CLOSE, action_for
from unpatch.sim.render import Renderer
from unpatch.sim.scene import Scene, World
from unpatch.sim.tasks import SETTLING_ACTION, SETTLING_STEPS, Task
from unpatch.sim.view import CAMERAS

STEP_LIMIT = 450
FRAME_EVERY = 3
FEWEST_LABELS = 5  # a frame needs this many undisturbed actions after it
MOST_OBJECTS = 8
SPARE_LAYOUTS = 200


def record(
    task: Task, episodes: range, seed: int, image_size: int, chunk: int
) -> dict[str, np.ndarray]:
    """Runs the expert, and returns training data as columns with a row for each frame.

    Each frame comes with the robot's state, the expert's next `chunk` actions, its waypoint, and
    the objects' positions in the image.
    """
    scene = Scene(task)
    renderer = Renderer(scene, image_size, draft=True)
    posed = mujoco.MjData(scene.model)
    names = list(scene.env.obj_body_id)
    kinds = [name.rsplit("_", 1)[0] for name in names] + [""] * (MOST_OBJECTS - len(names))
    joints = {
        name: scene.model.joint(f"{name}_joint0").qposadr[0] for name in scene.env.objects_dict
    }

    def fresh(index: int, seed: int) -> World:
        return scene.reset(layout_seed("demonstration", seed, task.suite, task.index, index))

    spare = np.array([fresh(episodes.start + i, ~seed).data.qpos for i in range(SPARE_LAYOUTS)])
    columns = defaultdict(list)
    for episode in episodes:
        rng = np.random.default_rng([seed, task.index, episode])
        world = fresh(episode, seed)
        # Official starts vary the arm's pose, which the task's sampler does not.
        world.data.qpos[:7] += rng.normal(0, 0.025, 7)
        for _ in range(SETTLING_STEPS):
            world.step(SETTLING_ACTION)
        start = world.data.qpos.copy()
        for stretch in _undisturbed_stretches(world, rng):
            for first in range(0, len(stretch) - FEWEST_LABELS + 1, FRAME_EVERY):
                steps = stretch[first : first + chunk]
                snapshot = steps[0]["snapshot"]
                # Move the objects that play no part yet, so that each frame shows new positions.
                for name, at in joints.items():
                    untouched = np.abs(snapshot[at : at + 3] - start[at : at + 3]).max() < 0.004
                    if untouched and not any(name in step["uses"] for step in steps):
                        snapshot[at : at + 2] = spare[rng.integers(SPARE_LAYOUTS), at : at + 2]
                scene.pose(posed, snapshot)
                actions = np.full((chunk, 7), np.nan, np.float32)
                actions[: len(steps)] = [step["action"] for step in steps]
                columns["image"].append(renderer.render(snapshot))
                columns["state"].append(steps[0]["state"].astype(np.float32))
                columns["waypoint"].append(steps[0]["waypoint"].astype(np.float32))
                columns["actions"].append(actions)
                columns["places"].append(_places_in_frame(scene, posed))
    renderer.close()
    frames = len(columns["image"])
    return {name: np.array(values) for name, values in columns.items()} | {
        "kinds": np.tile(kinds, (frames, 1)),
        "instruction": np.full(frames, task.instruction),
    }


def _undisturbed_stretches(
    world: World, rng: np.random.Generator
) -> Iterator[list[dict[str, Any]]]:
    steps = 0
    while steps < STEP_LIMIT:
        stretch, success = [], False
        for _ in range(rng.choice([8, 11, 14, 17])):
            skill = current_skill(world)
            command = skill.command(world)
            action = action_for(world, command)
            seen = {"snapshot": world.snapshot, "state": world.proprio, "uses": skill.uses}
            stretch.append(seen | {"action": action, "waypoint": command.goal})
            success |= world.step(action)
        yield stretch
        if success:
            return
        steps += len(stretch) + _disturb(world, rng)


def _disturb(world: World, rng: np.random.Generator) -> int:
    bias = rng.normal(0, rng.uniform(0.1, 0.6), 6) * (1, 1, 0.7, 0.15, 0.15, 0.2)
    closes_by_mistake = rng.random() < 0.1
    steps = int(rng.integers(4, 13) if closes_by_mistake else rng.integers(1, 5))
    for _ in range(steps):
        action = action_for(world, current_skill(world).command(world))
        action[:6] += bias
        if closes_by_mistake:
            action[6] = CLOSE
        world.step(action)
    return steps


def _places_in_frame(scene: Scene, data: mujoco.MjData) -> np.ndarray:
    """Returns each object's row and column in the upright frame, from 0 to 1."""
    camera = data.camera(CAMERAS["agent"])
    bodies = list(scene.env.obj_body_id.values())
    right, up, back = ((data.xpos[bodies] - camera.xpos) @ camera.xmat.reshape(3, 3)).T
    span = -2 * back * np.tan(np.radians(scene.model.cam_fovy[camera.id]) / 2)
    places = np.full((MOST_OBJECTS, 2), -1, np.float32)
    places[: len(bodies)] = np.column_stack([0.5 - up / span, 0.5 - right / span])
    return places

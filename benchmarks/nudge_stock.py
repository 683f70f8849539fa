"""The control for `parity.py`: does stock LIBERO repeat its own recording, once nudged?

    python nudge_stock.py ASSETS RECORDINGS FINDINGS SUITE-INDEX …

For each stretch in which unpatch differed, it finds the smallest nudge to the first state after
which stock differs from itself by more than the same limit. If there is none, it runs the stretch
with a solver that goes on until it has converged, as ours does.
"""

import contextlib
import json
import sys
from pathlib import Path

import libero.libero
import mujoco
import numpy as np
from record_stock import new_env, reset, spare_work, task_files
from recordings import POSITIONS, STRETCH

NUDGES, TRIES = (1e-14, 1e-12, 1e-10, 1e-8), 6


@contextlib.contextmanager
def undone(stock):
    """Afterwards, the physics and the controller are as before, to the last bit."""
    model, data, robot = stock.sim.model._model, stock.sim.data._data, stock.robots[0]
    everything = mujoco.mjtState.mjSTATE_INTEGRATION
    state = np.empty(mujoco.mj_stateSize(model, everything))
    mujoco.mj_getState(model, data, state, everything)
    controller, fingers = dict(vars(robot.controller)), robot.gripper.current_action
    yield
    mujoco.mj_setState(model, data, state, everything)
    vars(robot.controller).update(controller)
    robot.gripper.current_action = fingers


def error_after(stock, actions, state):
    for action in actions:
        stock.step(action)
    return float(np.abs(stock.sim.data.qpos - state[: stock.sim.model.nq]).max())


def smallest_nudge(stock, actions, state):
    random = np.random.default_rng(0)
    for nudge in np.repeat(NUDGES, TRIES):
        with undone(stock):
            stock.sim.data.qpos[:] += random.uniform(-nudge, nudge, stock.sim.model.nq)
            error = error_after(stock, actions, state)
        if error > POSITIONS:
            return {"nudge": nudge, "error": error}
    return {"nudge": None}


def error_when_converged(stock, actions, state):
    options = stock.sim.model._model.opt
    usual = options.tolerance, options.ls_tolerance
    options.tolerance, options.ls_tolerance = 1e-10 * usual[0], 1e10 * usual[1]
    with undone(stock):
        error = error_after(stock, actions, state)
    options.tolerance, options.ls_tolerance = usual
    return error


def controls_of(stock, recording, start, differing):
    reset(stock, int(recording["seeds"][start]))
    stock.set_init_state(recording["starts"][recording["numbers"][start]])
    for stretch in range(max(differing) + 1):
        steps = np.s_[start, stretch * STRETCH : (stretch + 1) * STRETCH]
        given = stock, recording["actions"][steps], recording["states"][steps][-1]
        found = smallest_nudge(*given) if stretch in differing else None
        if found and not found["nudge"]:
            found["converged"] = error_when_converged(*given)
        unnudged = error_after(*given)
        if found:
            yield {"start": start, "stretch": stretch, "unnudged": unnudged} | found


if __name__ == "__main__":
    libero.libero._assets_path_cache, recordings, findings, *tasks = sys.argv[1:]
    spare_work()
    for task in tasks:
        recording = dict(np.load(Path(recordings, f"{task}.npz")))
        errors = np.array(json.loads(Path(findings, f"{task}.json").read_text())["stretches"])
        stock = new_env(task_files(task)[1])  # without cameras, it would round differently
        controls = []
        for start, of_start in enumerate(errors):
            if differing := np.flatnonzero(of_start > POSITIONS).tolist():
                controls += controls_of(stock, recording, start, differing)
        stock.close()
        Path(findings, f"{task}.controls").write_text(json.dumps(controls))

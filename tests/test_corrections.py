"""The simulators give the benchmark that stock LIBERO gave on MuJoCo 3.3.2, and only through the
corrections. `benchmarks/run.py parity --references` recorded what they are compared with."""

import contextlib
import functools

import mujoco
import numpy as np
import pytest
from recordings import (
    KEPT,
    KEPT_PIXELS,
    PIXELS,
    POSITIONS,
    REFERENCES,
    STRETCH,
    follow,
    pixel_errors,
)
from stock import not_drawing

from unpatch.sim import control, corrections, scene
from unpatch.sim.scene import Scene
from unpatch.sim.simulators import FastSimulator, StockSimulator
from unpatch.sim.tasks import SETTLING_ACTION, Task
from unpatch.sim.view import CAMERAS, View

VIEW = View(tuple(CAMERAS), 256, 256)


def reference(name):
    suite, index = name.split("-")
    return Task(suite, int(index)), dict(np.load(REFERENCES / f"{name}.npz"))


def position_error(name, kind=FastSimulator):
    task, recording = reference(name)
    simulator = Scene(task) if kind is FastSimulator else kind(task, None)  # without cameras
    return follow(simulator, recording, 0).errors.max()


def pixel_error(name, kind=FastSimulator):
    """The larger of the two cameras' mean differences, once the objects have settled."""
    task, recording = reference(name)
    recording |= {key: recording[key][:, :STRETCH] for key in ("actions", "states")}
    last_step = not_drawing(unless=lambda sim: sim.data.time > 0.05 * (STRETCH - 1))
    with last_step, contextlib.closing(kind(task, VIEW)) as simulator:
        (frames,) = follow(simulator, recording, 0, pictured=[0]).frames
    return pixel_errors(frames[KEPT_PIXELS], recording["settled"]).max()


@pytest.mark.parametrize("name", KEPT)
def test_the_fast_simulator_follows_stock_libero(name):
    assert position_error(name) < POSITIONS
    assert pixel_error(name) < PIXELS


def test_the_stock_simulator_is_corrected_too():
    assert position_error("libero_spatial-5", StockSimulator) < POSITIONS
    assert pixel_error("libero_object-0", StockSimulator) < PIXELS


@pytest.mark.parametrize("correction", ["one_contact_per_pair", "thorough_solver"])
def test_motion_differs_without(correction, monkeypatch):
    monkeypatch.setattr(corrections, correction, lambda model: None)
    assert position_error("libero_spatial-5") > 10 * POSITIONS


def test_the_bowl_settles_elsewhere_without_shallower_boxes(monkeypatch):
    def no_boxes(model, data):
        contacts = corrections.contacts_in(model, data)
        return contacts._replace(geom_type=np.full_like(model.geom_type, control.BOX + 1))

    monkeypatch.setattr(scene, "contacts_in", no_boxes)
    assert position_error("libero_spatial-5") > 100 * POSITIONS


def test_the_floor_is_darker_without_linear_textures(monkeypatch):
    monkeypatch.setattr(corrections, "linear_textures", lambda model: None)
    # The fast simulator loads its textures itself, and always as linear.
    assert pixel_error("libero_object-0", StockSimulator) > 100 * PIXELS


STACKED_BOXES = """
<mujoco><worldbody>
  <geom type="box" size=".5 .5 .1"/>
  <body pos="0 0 .19"><freejoint/><geom type="box" size=".1 .1 .1"/></body>
  <body pos=".3 0 .19"><freejoint/><geom type="cylinder" size=".05 .1"/></body>
</worldbody></mujoco>
"""


def test_a_users_own_model_is_left_alone():
    heard = []
    mujoco.set_mju_user_warning(heard.append)
    with contextlib.ExitStack() as stack:
        stack.callback(mujoco.set_mju_user_warning, None)
        ours = stack.enter_context(contextlib.closing(FastSimulator(Task("libero_10", 0), VIEW)))
        step = functools.partial(ours.reset(0, 0).step, SETTLING_ACTION)
        step()
        model = mujoco.MjModel.from_xml_string(STACKED_BOXES)
        data = mujoco.MjData(model)
        mujoco.mj_forward(model, data)
        assert data.contact.dist == pytest.approx(-0.01, abs=1e-5)  # the whole depth
        assert mujoco.mj_geomDistance(model, data, 0, 1, 1, None) == pytest.approx(-0.01)
        assert (data.contact.geom == 2).any(1).sum() > 1  # the cylinder's several contacts
        assert model.opt.tolerance == 1e-8

        step()
        data.qpos[0] = np.nan
        mujoco.mj_step(model, data)
        assert "QPOS" in heard[0]

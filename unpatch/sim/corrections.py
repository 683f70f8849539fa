"""Undoes what MuJoCo has changed since 3.3.2, on which LIBERO's published success rates hold.

Each correction acts on one of our models, and none on MuJoCo itself.
"""

import ctypes
import functools
from typing import Any

import mujoco
import numpy as np

from unpatch.sim import control

SOLVER_TOLERANCE = 1e-18


def correct(env: Any) -> None:
    """Corrects a robosuite environment, now and each time that a reset compiles its model anew."""
    compile_model = env._initialize_sim

    def compile_and_correct(xml_string: str | None = None) -> None:
        compile_model(xml_string)
        _correct(env.sim)

    env._initialize_sim = compile_and_correct
    _correct(env.sim)


def _correct(sim: Any) -> None:
    model, data = sim.model._model, sim.data._data
    linear_textures(model)
    one_contact_per_pair(model)
    thorough_solver(model)
    contacts = contacts_in(model, data)

    def step() -> None:
        control.begin_substep(model._address, data._address, contacts)
        mujoco.mj_step2(model, data)

    sim.step = step


def linear_textures(model: mujoco.MjModel) -> None:
    """Treats all textures as linear.

    Since 3.3.3, MuJoCo draws a PNG darker if it is marked as sRGB, as the Object suite's floor is.
    """
    model.tex_colorspace[:] = mujoco.mjtColorSpace.mjCOLORSPACE_LINEAR


def one_contact_per_pair(model: mujoco.MjModel) -> None:
    """Gives two convex shapes one contact point. Since 3.8, MuJoCo gives them several."""
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MULTICCD)


def thorough_solver(model: mujoco.MjModel) -> None:
    """Tightens the solver's tolerance, so that it runs until it has converged.

    Since 3.11, Newton's method skips a step that promises less than the tolerance. It used to stop
    after such a step, which left about the square of the error. The line search's tolerance is a
    multiple of the solver's, and is rescaled so that it stays as it was.
    """
    model.opt.ls_tolerance *= model.opt.tolerance / SOLVER_TOLERANCE
    model.opt.tolerance = SOLVER_TOLERANCE


def contacts_in(model: mujoco.MjModel, data: mujoco.MjData) -> control.Contacts:
    """Returns the views that `control.begin_substep` needs to correct contacts between boxes."""
    count = (ctypes.c_int * 1).from_address(data._address + _offset_of_ncon())
    # MuJoCo's views end at the last contact, and ours must reach those of later steps too.
    present, data.ncon = data.ncon, model.nconmax
    views = (data.contact.dist, data.contact.frame, data.contact.geom)
    data.ncon = present
    return control.Contacts(np.ctypeslib.as_array(count), *views, model.geom_type, data.geom_xmat)


@functools.cache
def _offset_of_ncon() -> int:
    """Finds where `mjData` keeps its number of contacts, since the bindings give only a copy."""
    data = mujoco.MjData(mujoco.MjModel.from_xml_string("<mujoco/>"))
    data.ncon = mark = 0x5CA1AB1E
    fields = ctypes.string_at(data._address, data.energy.ctypes.data - data._address)
    return fields.index(bytes(ctypes.c_int(mark)))

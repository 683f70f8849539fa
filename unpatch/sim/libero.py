"""Imports LIBERO without its prompts, downloads and files in the home folder."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import mujoco
import numpy as np

from unpatch.sim import gl
from unpatch.sim.assets import find_assets
from unpatch.sim.compiler import compile_without_textures, release_freed_memory
from unpatch.sim.corrections import correct
from unpatch.sim.packages import check_installed
from unpatch.sim.tasks import Task

PLACEMENT_ATTEMPTS = 20


@functools.cache
def import_libero() -> ModuleType:
    """Imports and returns LIBERO's `env_wrapper` module, set up to read the checked assets."""
    check_installed()
    assets = str(find_assets())
    gl.load_egl()
    from libero.libero import get_libero_path

    def our_path(key: str) -> str:
        return assets if key == "assets" else get_libero_path(key)

    # Without this optional module robosuite warns at every import.
    sys.modules.setdefault("robosuite.macros_private", ModuleType("macros_private"))
    with (
        # LIBERO's own lookup obeys LIBERO_CONFIG_PATH, which other tools point at other assets.
        mock.patch("libero.libero.get_libero_path", our_path),
        # robosuite asserts that EGL numbers its devices as CUDA does, which is often untrue.
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""),
        warnings.catch_warnings(action="ignore"),
    ):
        from libero.libero.envs import env_wrapper
    return env_wrapper


@contextlib.contextmanager
def logged_warnings() -> Iterator[None]:
    """Sends MuJoCo's warnings to the log, and then restores the caller's handler.

    MuJoCo has one handler for all models, and its default writes a file in the working folder.
    """
    callers = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(gl.on_mujoco_warning)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(callers)


@logged_warnings()
def make_env(task: Task, render_size: int | None = None) -> Any:
    """Builds a corrected `ControlEnv`, with both cameras if a size is given and none otherwise."""
    libero = import_libero()
    if render_size:
        gl.share_display_with_robosuite()
    stock = libero.ControlEnv(
        bddl_file_name=str(task.bddl_file),
        use_camera_obs=render_size is not None,
        has_offscreen_renderer=render_size is not None,
        camera_heights=render_size or 128,
        camera_widths=render_size or 128,
    )
    correct(stock.env)
    return stock


def make_env_without_textures(task: Task) -> tuple[Any, dict[int, Path]]:
    """Builds `make_env`'s environment with blank textures, and returns their files by id."""
    import_libero()
    from robosuite.utils.binding_utils import MjSim

    files: dict[int, Path] = {}
    no_contacts = int(mujoco.mjtDisableBit.mjDSBL_CONTACT)

    def compiled(xml: str) -> Any:
        model, left_out = compile_without_textures(xml)
        files.update(left_out)
        # Objects overlap until they are placed, and nothing needs those thousands of contacts.
        model.opt.disableflags |= no_contacts
        return MjSim(model)

    with mock.patch.object(MjSim, "from_xml_string", compiled):
        stock = make_env(task)
    stock.env.sim.model.opt.disableflags &= ~no_contacts
    release_freed_memory()
    return stock, files


@logged_warnings()
def seed_layout(layout_seed: int, reset: Callable[[], object]) -> None:
    """Runs `reset` so that the layout depends on the seed alone.

    LIBERO's samplers draw from NumPy's global generator. Its own `reset` retries a failed
    placement as well, but also swallows every other error, and never gives up.
    """
    from robosuite.utils.errors import RandomizationError

    callers_state = np.random.get_state()
    np.random.seed(layout_seed)
    try:
        for _ in range(PLACEMENT_ATTEMPTS):
            with contextlib.suppress(RandomizationError):
                reset()
                return
        raise RuntimeError(f"LIBERO cannot place the objects with layout seed {layout_seed}")
    finally:
        np.random.set_state(callers_state)


def fixtures_and_markers(env: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids of the fixtures and of the markers.

    LIBERO changes both in the *model*, so they are missing from a saved state. Fixtures are bodies
    that are placed at each reset, such as a cabinet. Markers are sites that are shown and hidden
    during an episode, such as the stove's flame.
    """
    fixtures = [env.obj_body_id[name] for name in env.fixtures_dict]
    markers = [
        env.sim.model.site_name2id(site)
        for name in dict.fromkeys(env.visualization_sites_list)  # each hard reset lists them again
        for site, _ in env.get_object(name).object_properties["vis_site_names"].values()
    ]
    return np.array(fixtures, int), np.array(markers, int)

"""Which device draws, whatever the shell says, and what becomes of OpenGL's errors."""

import os
import subprocess
import sys

import pytest

from unpatch import UnpatchError
from unpatch.sim import gl

OTHER_TOOLS = {
    "MUJOCO_GL": "osmesa",
    "PYOPENGL_PLATFORM": "osmesa",
    "MUJOCO_EGL_DEVICE_ID": "7",
    "CUDA_VISIBLE_DEVICES": "3",
    "GALLIUM_DRIVER": "softpipe",
    "MESA_GL_VERSION_OVERRIDE": "4.1FC",
    "MESA_LOADER_DRIVER_OVERRIDE": "zink",
    "__EGL_VENDOR_LIBRARY_FILENAMES": "/nowhere/10_nvidia.json",
    "DISPLAY": "",
}


def test_devices_are_chosen_by_what_they_are_and_not_by_their_place():
    cards = [gl.Device(f"cuda {number}", False, number) for number in (2, 0, 1)]
    devices = [gl.Device("hidden", False, None), *cards, gl.Device("mesa", True, None)]
    chosen = [gl.chosen_device(devices, worker).handle for worker in (None, 0, 1, 2, 3)]
    assert chosen == ["mesa", "cuda 0", "cuda 1", "cuda 2", "cuda 0"]
    with pytest.raises(UnpatchError, match="no software device"):
        gl.chosen_device(cards, None)
    with pytest.raises(UnpatchError, match="no NVIDIA GPU"):
        gl.chosen_device(devices[-1:], 0)


def test_mesa_draws_in_a_shell_that_is_set_up_for_other_tools():
    command = [sys.executable, "-c", "from unpatch.sim import gl; print(gl.renderer_name())"]
    done = subprocess.run(command, env=os.environ | OTHER_TOOLS, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (gl.renderer_name(), "")
    assert gl.is_software()


def test_an_error_that_mujoco_only_warns_of_is_a_crash():
    gl.make_current()
    gl.on_mujoco_warning("OpenGL error 0x505 in or before mjr_makeContext")
    with pytest.raises(gl.RenderError, match="ran out of memory") as caught:
        gl.check()
    assert gl.spoils_frames(caught.value) and not gl.spoils_frames(ValueError())
    gl.check()


def test_an_error_that_is_left_in_opengl_is_a_crash():
    gl.make_current()
    from OpenGL import platform

    platform.PLATFORM.GL.glEnable(0xDEAD)  # as MuJoCo calls it, without PyOpenGL's own check
    with pytest.raises(gl.RenderError, match="0x500"):
        gl.check()

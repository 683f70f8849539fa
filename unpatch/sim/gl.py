"""The process's one OpenGL context.

A context per scene is a trap: when an old one is finalised it unbinds the current one, and
frames turn to garbage with no error.
"""

import atexit
import functools
import os
from typing import Any

from unpatch.errors import UnpatchError

INSTALL_MESA = "sudo apt-get install -y libegl1 libgl1 libgl1-mesa-dri libglib2.0-0"


def load_egl() -> Any:
    os.environ["MUJOCO_GL"] = os.environ["PYOPENGL_PLATFORM"] = "egl"
    try:
        import mujoco.egl
    except (ImportError, AttributeError, OSError) as error:
        raise _unavailable(error) from error
    return mujoco.egl


def make_current() -> None:
    _context().make_current()


def renderer_name() -> str:
    """The driver that draws the frames. Another one may round pixels differently."""
    make_current()
    from OpenGL import GL

    return GL.glGetString(GL.GL_RENDERER).decode()


@functools.cache
def _context() -> Any:
    try:
        # MuJoCo draws into framebuffers of its own, so the size does not matter.
        context = load_egl().GLContext(1, 1)
    except (ImportError, RuntimeError) as error:
        raise _unavailable(error) from error
    atexit.register(context.free)  # its finaliser would run after EGL's module is gone
    return context


def _unavailable(error: Exception) -> UnpatchError:
    return UnpatchError(f"Cannot render with EGL ({error}). On Debian or Ubuntu: {INSTALL_MESA}")

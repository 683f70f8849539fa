"""The process's one OpenGL context.

A context per scene is a trap: when an old one is finalised it unbinds the current one, and
frames turn to garbage with no error.
"""

import atexit
import ctypes
import functools
import os
from typing import Any

from unpatch.errors import UnpatchError

EGL_CUDA_DEVICE_NV = 0x323A
INSTALL_MESA = "sudo apt-get install -y libegl1 libgl1 libgl1-mesa-dri libglib2.0-0"


def load_egl() -> Any:
    os.environ["MUJOCO_GL"] = os.environ["PYOPENGL_PLATFORM"] = "egl"
    try:
        import mujoco.egl
    except (ImportError, AttributeError, OSError) as error:
        raise _unavailable(error) from error
    return mujoco.egl


def choose_device(worker: int) -> None:
    """Spreads workers over the GPUs that CUDA may use, unless the user has named an EGL device."""
    if devices := cuda_visible_devices(_cuda_ordinals()):
        os.environ.setdefault("MUJOCO_EGL_DEVICE_ID", str(devices[worker % len(devices)]))


def cuda_visible_devices(ordinals: list[int | None]) -> list[int]:
    """EGL's numbers for CUDA's devices 0, 1, …, given each EGL device's CUDA number, if any."""
    return [ordinals.index(ordinal) for ordinal in sorted({n for n in ordinals if n is not None})]


def _cuda_ordinals() -> list[int | None]:
    egl = load_egl().EGL
    signature = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    query = ctypes.cast(egl.eglGetProcAddress("eglQueryDeviceAttribEXT"), signature)
    ordinals: list[int | None] = []
    for device in egl.eglQueryDevicesEXT():
        ordinal = ctypes.c_ssize_t()
        known = query(
            ctypes.cast(device, ctypes.c_void_p), EGL_CUDA_DEVICE_NV, ctypes.byref(ordinal)
        )
        ordinals.append(ordinal.value if known else None)
    egl.eglGetError()  # a device that is not CUDA's leaves one behind
    return ordinals


def make_current() -> None:
    _context().make_current()


def renderer_name() -> str:
    """The driver that draws the frames. Another one may round pixels differently."""
    make_current()
    from OpenGL import GL

    return GL.glGetString(GL.GL_RENDERER).decode()


def is_software() -> bool:
    return renderer_name().startswith("llvmpipe")


@functools.cache
def _context() -> Any:
    try:
        # MuJoCo draws into framebuffers of its own, so the size does not matter.
        context = load_egl().GLContext(1, 1)
    except (ImportError, RuntimeError) as error:
        raise _unavailable(error) from error
    # The process's end frees it. Its own finaliser would run after EGL has shut down, and complain.
    atexit.register(setattr, context, "_context", None)
    return context


def _unavailable(error: Exception) -> UnpatchError:
    return UnpatchError(f"Cannot render with EGL ({error}). On Debian or Ubuntu: {INSTALL_MESA}")

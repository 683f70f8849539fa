"""Holds the process's one OpenGL context: Mesa's software renderer, unless a GPU is asked for.

Scenes must not have a context each. When an old context is finalised it unbinds the current one,
and frames turn to garbage with no error.
"""

import ctypes
import functools
import logging
import os
import sys
from typing import Any, NamedTuple

from unpatch.errors import UnpatchError
from unpatch.machine import require_linux

# MuJoCo and PyOpenGL read these once, when they are imported.
ENVIRONMENT = {"MUJOCO_GL": "egl", "PYOPENGL_PLATFORM": "egl"}
INSTALL_MESA = "sudo apt-get install -y libegl1 libgl1 libgl1-mesa-dri libglib2.0-0"
EGL_CUDA_DEVICE_NV, GL_OUT_OF_MEMORY = 0x323A, 0x505
# MuJoCo lists only ten EGL devices. Eight GPUs appear as sixteen, before Mesa's software device.
MOST_DEVICES = 256
_VENDORS = "__EGL_VENDOR_LIBRARY_FILENAMES"

_gpu: int | None = None
_warned_of: list[str] = []


class RenderError(Exception):
    """OpenGL has reported an error, so that this process's frames cannot be trusted."""


class Device(NamedTuple):
    """A device that EGL can draw with."""

    handle: Any
    is_software: bool
    cuda_number: int | None  # None if CUDA does not see the device


def use_gpu(worker: int) -> None:
    """Makes this process draw on a GPU. Call it before anything is drawn.

    `worker` is the process's number, by which workers are spread over the GPUs that CUDA may use.
    """
    global _gpu
    _gpu = worker


@functools.cache
def load_egl() -> Any:
    """Imports and returns `mujoco.egl`.

    Call it before MuJoCo is imported, since the shell may be set up for another renderer.
    """
    require_linux()
    os.environ.update(ENVIRONMENT)
    if _gpu is None:
        _keep_mesa_plain()
    loaded = sys.modules.get("OpenGL.platform")
    if loaded and type(loaded.PLATFORM).__name__ == "OSMesaPlatform":
        raise UnpatchError(
            "This program has already loaded PyOpenGL for OSMesa, and unpatch draws with EGL. "
            "Set MUJOCO_GL=egl and PYOPENGL_PLATFORM=egl before it imports mujoco or OpenGL."
        )
    try:
        import mujoco.egl
    except (ImportError, AttributeError, OSError) as error:
        raise _unavailable(f"EGL does not load: {error}") from error
    return mujoco.egl


def make_current() -> None:
    """Binds the process's context to this thread, creating it on the first call."""
    egl = load_egl().EGL
    egl.eglMakeCurrent(_display(), egl.EGL_NO_SURFACE, egl.EGL_NO_SURFACE, _context())


def share_display_with_robosuite() -> None:
    """Makes robosuite draw on our device.

    Otherwise it takes the first device, or the one that CUDA_VISIBLE_DEVICES numbers.
    """
    display = _display()
    from robosuite.renderers.context import egl_context

    egl_context.EGL_DISPLAY = display


def renderer_name() -> str:
    """Names the driver that draws the frames. Another one may round pixels differently."""
    make_current()
    from OpenGL import GL

    return GL.glGetString(GL.GL_RENDERER).decode()


def is_software() -> bool:
    return renderer_name().startswith("llvmpipe")


def on_mujoco_warning(text: str) -> None:
    """Logs a warning of MuJoCo's, and keeps an OpenGL error in it for `check`.

    MuJoCo consumes OpenGL's errors as it loads a scene, and reports them only as warnings.
    """
    if text.startswith("OpenGL error"):
        _warned_of.append(text.split()[2])
    logging.getLogger("mujoco").warning(text)


def check() -> None:
    """Raises `RenderError` if OpenGL has reported an error. Call it after drawing.

    OpenGL itself goes on after an error, and draws wrong frames.
    """
    from OpenGL import GL

    codes = [int(code, 16) for code in _warned_of] + [GL.glGetError()]
    _warned_of.clear()
    if codes[0]:
        problem = "ran out of memory" if GL_OUT_OF_MEMORY in codes else "failed"
        remedy = "Lower `workers`" + ("." if _gpu is None else ", or set `renderer: software`.")
        raise RenderError(f"Rendering {problem} (OpenGL error {codes[0]:#x}). {remedy}")


def spoils_frames(error: Exception) -> bool:
    """Whether an error came from OpenGL, so that later frames cannot be trusted."""
    from OpenGL.error import GLError  # PyOpenGL checks after each of its own calls

    return isinstance(error, RenderError | GLError)


def chosen_device(devices: list[Device], gpu: int | None) -> Device:
    """Picks the GPU for worker number `gpu`, or the software device if that is None."""
    if gpu is None:
        if software := [device for device in devices if device.is_software]:
            return software[0]
        raise _unavailable("EGL has no software device")
    # EGL and CUDA number their devices differently.
    cards = {device.cuda_number: device for device in devices if device.cuda_number is not None}
    if not cards:
        raise _unavailable("EGL sees no NVIDIA GPU")
    return cards[sorted(cards)[gpu % len(cards)]]


def _keep_mesa_plain() -> None:
    """Clears environment variables that hide or alter Mesa. Other simulators' guides set them."""
    os.environ["GALLIUM_DRIVER"] = "llvmpipe"
    for name in ("GL_VERSION", "GLSL_VERSION", "LOADER_DRIVER"):
        os.environ.pop(f"MESA_{name}_OVERRIDE", None)
    if "mesa" not in os.environ.get(_VENDORS, ""):
        os.environ.pop(_VENDORS, None)


def _devices() -> list[Device]:
    egl = load_egl().EGL

    def function(name: str, *signature: Any) -> Any:
        return ctypes.cast(egl.eglGetProcAddress(name), ctypes.CFUNCTYPE(*signature))

    asking = (egl.EGLDeviceEXT, ctypes.c_int)
    text_of = function("eglQueryDeviceStringEXT", ctypes.c_char_p, *asking)
    number_of = function("eglQueryDeviceAttribEXT", ctypes.c_uint, *asking, ctypes.c_void_p)
    devices = []
    for handle in egl.eglQueryDevicesEXT(MOST_DEVICES):
        number, extensions = ctypes.c_ssize_t(), text_of(handle, egl.EGL_EXTENSIONS) or b""
        is_cudas = number_of(handle, EGL_CUDA_DEVICE_NV, ctypes.byref(number))
        is_mesas = b"EGL_MESA_device_software" in extensions
        devices.append(Device(handle, is_mesas, number.value if is_cudas else None))
    egl.eglGetError()  # clears the error from asking about a device that CUDA does not see
    return devices


@functools.cache
def _display() -> Any:
    egl = load_egl().EGL
    try:
        device = chosen_device(_devices(), _gpu)
        display = egl.eglGetPlatformDisplayEXT(egl.EGL_PLATFORM_DEVICE_EXT, device.handle, None)
        egl.eglInitialize(display, None, None)
    except egl.error.GLError as error:
        raise _unavailable(f"EGL does not start: {error.err}") from error
    return display


@functools.cache
def _context() -> Any:
    """Creates our context. MuJoCo's is not used, since the user's models share its display."""
    egl, display = load_egl().EGL, _display()
    configs, count = (egl.EGLConfig * 1)(), ctypes.c_long()
    try:
        egl.eglChooseConfig(display, load_egl().EGL_ATTRIBUTES, configs, 1, count)
        egl.eglBindAPI(egl.EGL_OPENGL_API)
        return egl.eglCreateContext(display, configs[0], egl.EGL_NO_CONTEXT, None)
    except egl.error.GLError as error:
        raise _unavailable(f"EGL gives no context: {error.err}") from error


def _unavailable(why: str) -> UnpatchError:
    if _gpu is None:
        return UnpatchError(f"Cannot render with Mesa ({why}). On Debian or Ubuntu: {INSTALL_MESA}")
    return UnpatchError(
        f"Cannot render on a GPU ({why}). That needs the NVIDIA driver's EGL library, in a "
        "container `graphics` in NVIDIA_DRIVER_CAPABILITIES, and a GPU that is not split by MIG. "
        "Otherwise set `renderer: software`."
    )

"""Lets us draw in MuJoCo's place whenever it calls an OpenGL display list.

MuJoCo sets up each geom's pose, material and texture, and then calls a list that holds its
triangles. Compiling new lists for each frame takes longer than drawing them. So while MuJoCo draws,
we replace `glCallList` in the table through which libglvnd passes on this thread's OpenGL calls.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

from unpatch.sim import gl

_SLOTS = 2048  # the table has over 3,000 functions, in alphabetical order
_CallList = ctypes.CFUNCTYPE(None, ctypes.c_uint)
type Caller = Callable[[int], None]


@contextlib.contextmanager
def redirected(draw: Callable[[int, Caller], None]) -> Iterator[None]:
    """Calls `draw` in place of `glCallList`, with the list's number and the true function."""
    table, slot = _table(), _slot()
    original, errors = _CallList(table[slot]), []

    def replacement(number: int) -> None:
        try:
            draw(number, original)
        except BaseException as error:  # ctypes would only print it, and the frame would be wrong
            errors.append(error)

    with _replaced(table, slot, _CallList(replacement)):
        yield
    if errors:
        raise errors[0]


def can_redirect() -> bool:
    """Whether this system's OpenGL libraries let `redirected` work."""
    return _slot() is not None


@functools.cache
def _slot() -> Any:
    """Finds the place of `glCallList` in the table by trying each. Returns None if it has none."""
    gl.make_current()
    try:
        table = _table()
    except OSError, ValueError:
        return None
    call_list = ctypes.cast(gl.load_egl().EGL.eglGetProcAddress("glCallList"), _CallList)
    calls: list[int] = []
    probe, no_list = _CallList(calls.append), 2**31 - 1
    for slot in range(_SLOTS if table else 0):
        with _replaced(table, slot, probe):
            call_list(no_list)
        if calls:
            return slot
    return None


@contextlib.contextmanager
def _replaced(table: Any, slot: int, function: Any) -> Iterator[None]:
    # `ctypes.cast` would tie the function into a cycle, and with it a whole scene.
    before, table[slot] = table[slot], ctypes.c_void_p.from_buffer(function).value
    try:
        yield
    finally:
        table[slot] = before


def _table() -> Any:
    return ctypes.POINTER(ctypes.c_void_p).in_dll(_dispatcher(), "_glapi_tls_Current")


@functools.cache
def _dispatcher() -> ctypes.CDLL:
    return ctypes.CDLL("libGLdispatch.so.0")

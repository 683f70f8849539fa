"""Loads texture files straight into OpenGL, once for all the scenes that show them."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import mujoco
from PIL import Image

from unpatch.sim import gl
from unpatch.sim.draft import shrunk

# Textures that no scene shows stay loaded only while all together take less than this.
BYTES_KEPT = 200_000_000
_BYTES_PER_PIXEL = 4 * 4 / 3  # with the padding and the mipmaps
_ROWS_AT_ONCE = 64  # a strip stays in the processor's cache while it is copied


class _Source(NamedTuple):
    file: Path
    is_cube: bool
    draft: bool


class _Loaded(NamedTuple):
    name: int  # OpenGL's
    nbytes: float


_loaded: dict[_Source, _Loaded] = {}  # the least recently used comes first
_users: Counter[_Source] = Counter()


class SharedTextures:
    """Replaces a context's blank textures with the process's shared ones.

    The GL context must be current, here and in `release`.

    Args:
        context: MuJoCo's rendering context, for a model from `compile_without_textures`.
        files: The files to show, by texture id.
        draft: Whether to shrink them.
    """

    def __init__(self, context: mujoco.MjrContext, files: dict[int, Path], draft: bool) -> None:
        from OpenGL import GL

        flat = int(mujoco.mjtTexture.mjTEXTURE_2D)
        self._context = context
        self._sources: dict[int, _Source] = {}
        wanted = {
            texture: _Source(file, bool(context.textureType[texture] != flat), draft)
            for texture, file in files.items()
        }
        try:
            # Those that are loaded come first, so that making room for the others spares them.
            for texture, source in sorted(wanted.items(), key=lambda item: item[1] not in _loaded):
                blank = int(context.texture[texture])
                if source in _loaded:
                    GL.glDeleteTextures([blank])
                    _loaded[source] = _loaded.pop(source)
                else:
                    _loaded[source] = _fill(blank, source)
                context.texture[texture] = _loaded[source].name
                self._sources[texture] = source
                _users[source] += 1
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Gives the textures back. Call it before the context is freed, which would delete them."""
        self._detach()
        _make_room(0)

    def _detach(self) -> None:
        while self._sources:
            texture, source = self._sources.popitem()
            self._context.texture[texture] = 0
            _users[source] -= 1

    def __del__(self) -> None:
        """Saves the textures from a context that is collected without having been closed."""
        self._detach()


def _fill(name: int, source: _Source) -> _Loaded:
    """Loads a file as `mjr_uploadTexture` would, into a texture that MuJoCo has set up."""
    from OpenGL import GL

    picture = read_picture(source.file)
    if source.draft:
        picture = shrunk(picture)
    width, height = picture.size
    kind = GL.GL_TEXTURE_CUBE_MAP if source.is_cube else GL.GL_TEXTURE_2D
    sides = [GL.GL_TEXTURE_CUBE_MAP_POSITIVE_X + n for n in range(6)] if source.is_cube else [kind]
    nbytes = len(sides) * width * height * _BYTES_PER_PIXEL
    _make_room(nbytes)
    GL.glBindTexture(kind, name)
    for side in sides:
        GL.glTexImage2D(side, 0, GL.GL_RGB, width, height, 0, GL.GL_RGB, GL.GL_UNSIGNED_BYTE, None)
    for top in range(0, height, _ROWS_AT_ONCE):
        strip = picture.crop((0, top, width, min(top + _ROWS_AT_ONCE, height)))
        pixels = strip.tobytes("raw", "RGBX")
        for side in sides:
            GL.glTexSubImage2D(
                side, 0, 0, top, *strip.size, GL.GL_RGBA, GL.GL_UNSIGNED_BYTE, pixels
            )
    GL.glGenerateMipmap(kind)
    gl.check()
    return _Loaded(name, nbytes)


def read_picture(file: Path) -> Image.Image:
    """Reads a PNG's colours. Like MuJoCo, it ignores any transparency."""
    with Image.open(file) as picture:
        picture.load()
    picture.info.clear()
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _make_room(nbytes: float) -> None:
    from OpenGL import GL

    for source in [source for source in _loaded if not _users[source]]:
        if nbytes + sum(texture.nbytes for texture in _loaded.values()) > BYTES_KEPT:
            GL.glDeleteTextures([_loaded.pop(source).name])

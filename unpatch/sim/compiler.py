"""Compiles a scene without reading its texture files, which only the renderer needs.

MuJoCo would hold each picture in its cache, in the parsed scene and in the model.
"""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Iterator
from pathlib import Path

import mujoco
import numpy as np

# MuJoCo's cache takes meshes until it is full. This is enough for the robot's, which are the
# slowest to read and are part of every scene.
MESH_BYTES_KEPT = 80_000_000
_LIBC = ctypes.CDLL(None)


def compile_without_textures(xml: str) -> tuple[mujoco.MjModel, dict[int, Path]]:
    """Returns a model with a blank pixel for each texture file, and those files by texture id.

    `mj_ray` misses those of its meshes that collide with nothing.
    """
    spec = mujoco.MjSpec.from_string(xml)
    files = {}
    for number, texture in enumerate(spec.textures):
        if _is_a_file_as_it_stands(texture):
            files[number] = Path(texture.file).resolve()
            texture.file, texture.builtin = "", mujoco.mjtBuiltin.mjBUILTIN_FLAT
            texture.width = texture.height = 1
    with _small_cache():
        _cache_robot()
        model = _compile(spec)
    _drop_ray_trees(model)
    return model, files


def release_freed_memory() -> None:
    """Gives the gaps in the heap back to the system. A compilation leaves about 300 MB of them."""
    _LIBC.malloc_trim(0)


def _is_a_file_as_it_stands(texture: mujoco.MjsTexture) -> bool:
    """Whether MuJoCo would take a PNG's colours without cutting or flipping the picture."""
    is_altered = texture.hflip or texture.vflip or max(texture.gridsize) > 1
    return texture.file.endswith(".png") and texture.nchannel == 3 and not is_altered


def _drop_ray_trees(model: mujoco.MjModel) -> None:
    """Frees the bounding boxes of meshes that collide with nothing, which are half of a model."""
    for mesh in np.flatnonzero(model.mesh_graphadr < 0):
        first, count = model.mesh_bvhadr[mesh], model.mesh_bvhnum[mesh]
        for nodes in (model.bvh_aabb, model.bvh_child, model.bvh_nodeid, model.bvh_depth):
            _release_pages(nodes[first + 1 : first + count])
        # The root becomes a leaf with one face, so that nothing leads to the freed nodes.
        model.mesh_bvhnum[mesh], model.bvh_child[first], model.bvh_nodeid[first] = 1, -1, 0


def _release_pages(array: np.ndarray) -> None:
    """Gives the system the pages that lie wholly inside `array`. They read as zeros afterwards."""
    start = array.ctypes.data + -array.ctypes.data % mmap.PAGESIZE
    pages = (array.ctypes.data + array.nbytes - start) // mmap.PAGESIZE
    if pages > 0:
        size = ctypes.c_size_t(pages * mmap.PAGESIZE)
        _LIBC.madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)


@functools.cache
def _cache_robot() -> None:
    """Puts the robot's meshes into MuJoCo's cache before a room's can fill it."""
    from robosuite.utils.mjcf_utils import xml_path_completion

    _compile(mujoco.MjSpec.from_file(xml_path_completion("robots/panda/robot.xml")))


def _compile(spec: mujoco.MjSpec) -> mujoco.MjModel:
    # A simulator has one core, and each further thread would have a heap of its own.
    spec.compiler.usethread = False
    return spec.compile()


@contextlib.contextmanager
def _small_cache() -> Iterator[None]:
    """Limits MuJoCo's cache, which all models of the process share, and then restores its limit."""
    cache = mujoco.mj_getCache()
    capacity = mujoco.mj_getCacheCapacity(cache)
    mujoco.mj_setCacheCapacity(cache, min(capacity, MESH_BYTES_KEPT))
    try:
        yield
    finally:
        mujoco.mj_setCacheCapacity(cache, capacity)

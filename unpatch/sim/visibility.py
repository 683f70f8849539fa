"""Finds the triangles that can colour a sample of the frame. An uncertain triangle is kept.

Points are homogeneous, (x·w, y·w, w) for pixel (x, y) at depth w, so nothing needs clipping.
Nearness is 1/w, which is linear across a triangle on the screen. A pixel's four samples are at four
heights, so the frame is scanned in lines a quarter of a pixel apart.

A triangle *claims* each sample at which nothing is yet known to hide it. After the scan, it counts
as visible if one of its claims is still at least as near as all that is opaque there.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np

SAMPLES = ((0.375, 0.125), (0.875, 0.375), (0.125, 0.625), (0.625, 0.875))  # within a pixel
_ACROSS = np.array(SAMPLES)[:, 0].copy()
# These allow for rounding: GL moves corners by up to 1/512 pixel, and works in float32.
PIXEL_MARGIN, DEPTH_MARGIN = 0.008, 1e-4
SETTLED = 2.0**100  # the nearness of a sample that needs no drawing

# Nothing here allocates, and counting references to the arrays would be most of the work.
_OPTIONS: Any = {"error_model": "numpy", "_nrt": False, "fastmath": {"nnan", "nsz", "contract"}}
compiled, inlined = numba.njit(cache=True, **_OPTIONS), numba.njit(forceinline=True, **_OPTIONS)
type Four = tuple[float, float, float, float]


class Shapes(NamedTuple):
    """The triangles of all geoms. Each geom has one range of the vertices and one of the faces."""

    vertices: np.ndarray
    faces: np.ndarray
    first_vertex: np.ndarray
    first_face: np.ndarray
    is_opaque: np.ndarray


class Screen(NamedTuple):
    """The depth buffer, the distances of the clipping planes, and scratch arrays for the scan."""

    near: float
    far: float
    nearness: np.ndarray  # (line, column): something opaque is surely at least this near
    points: np.ndarray  # (vertex, 5): x·w, y·w, w, x, y
    likely: np.ndarray  # the faces of one geom that may show
    claims: np.ndarray  # (claim, 3): a face, and the line and column at which it may show
    claim_nearness: np.ndarray  # (claim,): the nearest that the face can be there


@compiled
def mark_visible(
    shapes: Shapes, matrices: np.ndarray, in_view: np.ndarray, window: Four,
    mirrored: bool, screen: Screen, visible: np.ndarray,
) -> None:  # fmt: skip
    """Sets `visible` for each face of the geoms `in_view` that may show inside `window`.

    `matrices` project each geom to the screen, and `window` is (left, right, bottom, top). If the
    scene is `mirrored`, no face is taken to hide another.
    """
    faces, points, claims, claimed = shapes.faces, screen.points, screen.claims, 0
    second, third = (2, 1) if mirrored else (1, 2)
    for geom in in_view:
        _project(shapes, geom, matrices[geom], points)
        count = 0
        for face in range(shapes.first_face[geom], shapes.first_face[geom + 1]):
            a, b, c = faces[face, 0], faces[face, second], faces[face, third]
            screen.likely[count] = face  # without a branch, which would mostly be guessed wrong
            count += _may_show(points, a, b, c, _bounds(points, a, b, c, screen.near, window))
        hides = shapes.is_opaque[geom] and not mirrored
        for face in screen.likely[:count]:
            a, b, c = faces[face, 0], faces[face, second], faces[face, third]
            bounds = _bounds(points, a, b, c, screen.near, window)
            claimed = _scan(screen, face, a, b, c, bounds, hides, claimed, visible)
    for at in range(claimed):
        nearest = screen.nearness[claims[at, 1], claims[at, 2]]
        visible[claims[at, 0]] |= screen.claim_nearness[at] >= nearest


@compiled
def _project(shapes: Shapes, geom: int, m: np.ndarray, points: np.ndarray) -> None:
    for at in range(shapes.first_vertex[geom], shapes.first_vertex[geom + 1]):
        x, y, z = shapes.vertices[at, 0], shapes.vertices[at, 1], shapes.vertices[at, 2]
        for row in range(3):
            points[at, row] = m[row, 0] * x + m[row, 1] * y + m[row, 2] * z + m[row, 3]
        nearness = 1 / max(points[at, 2], 1e-30)
        points[at, 3], points[at, 4] = points[at, 0] * nearness, points[at, 1] * nearness


@inlined
def _bounds(p: np.ndarray, a: int, b: int, c: int, near: float, window: Four) -> Four:
    """Returns a triangle's bounding rectangle, which is empty if it is behind the camera."""
    left, right, bottom, top = window
    if max(p[a, 2], p[b, 2], p[c, 2]) < 0.99 * near:
        return right, left, top, bottom
    if min(p[a, 2], p[b, 2], p[c, 2]) <= 0:
        return window
    return (
        max(left, min(p[a, 3], p[b, 3], p[c, 3]) - PIXEL_MARGIN),
        min(right, max(p[a, 3], p[b, 3], p[c, 3]) + PIXEL_MARGIN),
        max(bottom, min(p[a, 4], p[b, 4], p[c, 4]) - PIXEL_MARGIN),
        min(top, max(p[a, 4], p[b, 4], p[c, 4]) + PIXEL_MARGIN),
    )


@inlined
def _edge(p: np.ndarray, a: int, b: int) -> Four:
    """Returns the coefficients of the line through two points, and its rounding margin."""
    x = p[a, 1] * p[b, 2] - p[a, 2] * p[b, 1]
    y = p[a, 2] * p[b, 0] - p[a, 0] * p[b, 2]
    return x, y, p[a, 0] * p[b, 1] - p[a, 1] * p[b, 0], PIXEL_MARGIN * (abs(x) + abs(y))


@inlined
def _facing(p: np.ndarray, a: int, b: int, c: int) -> tuple[float, float]:
    """Returns a value that is positive if the triangle faces the camera, and its margin."""
    e, f, g = _edge(p, b, c), _edge(p, c, a), _edge(p, a, b)
    margin = max(e[3] * abs(p[a, 2]), f[3] * abs(p[b, 2]), g[3] * abs(p[c, 2]))
    return e[0] * p[a, 0] + e[1] * p[a, 1] + e[2] * p[a, 2], margin


@inlined
def _may_show(p: np.ndarray, a: int, b: int, c: int, bounds: Four) -> bool:
    """Rules out a triangle that faces away or falls between the samples, as most do."""
    (left, right, bottom, top), (volume, margin), found = bounds, _facing(p, a, b, c), False
    for x, y in SAMPLES:
        found |= (np.ceil(left - x) <= right - x) & (np.ceil(bottom - y) <= top - y)
    return found & (volume >= -margin)


@inlined
def _limits(edge: Four, reach: float) -> Four:
    """Returns the least and the greatest x that an edge allows, each as slope and offset in y."""
    x_factor, y_factor, constant, off = edge
    tiny = 1e-12 * off + 1e-100
    scale = -1 / (x_factor if abs(x_factor) > tiny else tiny)
    slope, offset = y_factor * scale, (constant + reach * off) * scale
    return (slope, offset, 0.0, 1e9) if scale < 0 else (0.0, -1e9, slope, offset)


@inlined
def _scan(
    screen: Screen, face: int, a: int, b: int, c: int,
    bounds: Four, hides: bool, claimed: int, visible: np.ndarray,
) -> int:  # fmt: skip
    """Claims the samples at which nothing is yet known to hide the face. Returns the new count."""
    p, nearness, claims, (left, right, bottom, top) = (
        screen.points,
        screen.nearness,
        screen.claims,
        bounds,
    )
    e, f, g = _edge(p, b, c), _edge(p, c, a), _edge(p, a, b)
    volume, margin = _facing(p, a, b, c)
    is_sliver = volume <= margin  # rounding may turn it over, and give it any depth
    scale, reach = (0.0, 2.0) if is_sliver else (1 / volume, 1.0)
    dx, dy = (e[0] + f[0] + g[0]) * scale, (e[1] + f[1] + g[1]) * scale
    base = SETTLED / 2 if is_sliver else (e[2] + f[2] + g[2]) * scale
    slack = PIXEL_MARGIN * (abs(dx) + abs(dy))
    nearest, farthest = 0.99 / screen.near - slack, 1.01 / screen.far + slack
    u, v, w = _limits(e, reach), _limits(f, reach), _limits(g, reach)

    for line in range(math.ceil(4 * bottom - 0.5), math.floor(4 * top - 0.5) + 1):
        across, y = _ACROSS[line & 3], (line + 0.5) / 4
        first = max(max(left, u[0] * y + u[1]), max(v[0] * y + v[1], w[0] * y + w[1]))
        last = min(min(right, u[2] * y + u[3]), min(v[2] * y + v[3], w[2] * y + w[3]))
        first, last = np.ceil(first - across), last - across
        if first > last:
            continue
        if claimed + last - first + 2 > len(claims):
            visible[face] = True
            break
        for column in range(int(first), int(last) + 1):
            x, before = column + across, nearness[line, column]
            at = base + dx * x + dy * y
            most = (at + slack) * (1 + DEPTH_MARGIN)
            claims[claimed, 0], claims[claimed, 1], claims[claimed, 2] = face, line, column
            screen.claim_nearness[claimed] = most
            claimed += most >= before
            sure = hides & (farthest < at) & (at < nearest) & (e[0] * x + e[1] * y + e[2] > e[3])
            sure &= (f[0] * x + f[1] * y + f[2] > f[3]) & (g[0] * x + g[1] * y + g[2] > g[3])
            nearness[line, column] = max(before, at - slack if sure else 0.0)
    return claimed

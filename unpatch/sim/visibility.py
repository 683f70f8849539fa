"""Finds the triangles that can colour a sample of the frame. An uncertain triangle is kept.

Points are homogeneous, (x·w, y·w, w) for pixel (x, y) at depth w, so nothing needs clipping.
Nearness is 1/w, which is linear across a triangle on the screen. A pixel's four samples are at four
heights, so the frame is scanned in lines a quarter of a pixel apart. A *window* is (left, right,
bottom, top) in whole pixels. Each geom has a matrix that projects its points, with a fourth row for
their height above the mirror, below which GL cuts off a reflection. It is 1 in a direct view.

Clusters of triangles are taken nearest first, and skipped if their box is hidden. A rough test of a
whole cluster at once then drops most triangles, and the rest are scanned. A triangle *claims* each
stretch of a line in which nothing is yet known to hide it. After the scan, it counts as visible if
it is still at least as near as all that is opaque somewhere in one of its claims.

A triangle hides only samples that are clearly inside it. One on an edge is a *seam*: it is surely
covered once the triangle across that edge is found too, since OpenGL leaves no gap between the two.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy import float32, int32, uint64

from unpatch.sim.clusters import CLUSTER_SIZE, Clusters

SAMPLES = ((0.375, 0.125), (0.875, 0.375), (0.125, 0.625), (0.625, 0.875))  # within a pixel
_ACROSS = np.array(SAMPLES)[:, 0].copy()
# These allow for rounding: GL moves corners by up to 1/512 pixel, and works in float32.
PIXEL_MARGIN, DEPTH_MARGIN, BOX_MARGIN = 0.008, 1e-4, 0.25
_CLIP_MARGIN = 1e-4  # metres within which rounding decides on which side of a mirror a point is
_FLOAT32_ERROR = 5e-7  # of a projected coordinate, relative to the sum of its terms' sizes
SETTLED = 2.0**100  # the nearness of a sample that needs no drawing
# What is known of a face that may show. A thin one faces away, or nearly, until GL has rounded its
# corners. An unchecked one may be thin, and may also cross a clipping plane.
ORDINARY, THIN, UNCHECKED = 1, 2, 3
CLAIM = np.dtype(
    [(name, int32) for name in ("face", "kind", "geom", "line", "first", "count")]
    + [(name, float32) for name in ("nearness", "slope")]  # the nearest that the face can be
)
SEAM = np.dtype([("edge", float), ("sample", int32), ("nearness", float32)])
SEAMS_KEPT = 2**13  # a seam that is forgotten only hides less

# Nothing here allocates, and counting references to the arrays would be most of the work.
_OPTIONS: Any = {"error_model": "numpy", "_nrt": False, "fastmath": {"nnan", "nsz", "contract"}}
_PRIVATE: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # these compile sooner
compiled = numba.njit(cache=True, **_OPTIONS | {"no_cfunc_wrapper": True})
called = numba.njit(**_PRIVATE, **_OPTIONS)
inlined = numba.njit(forceinline=True, **_PRIVATE, **_OPTIONS)
type Four = tuple[float, float, float, float]
type Point = tuple[Any, Any, Any]


class Screen(NamedTuple):
    """The depth buffer, the distances of the clipping planes, and scratch arrays for the scan."""

    near: float
    far: float
    nearness: np.ndarray  # (line, column): something opaque is surely at least this near
    likely: np.ndarray  # which faces of one cluster may show
    claims: np.ndarray  # of the type `CLAIM`
    seams: np.ndarray  # a hash table of the type `SEAM`


class Visible(NamedTuple):
    """What has to be drawn."""

    faces: np.ndarray  # the kind of each face that may show, such as `ORDINARY`, and else 0
    windows: np.ndarray  # in which each geom may show


class Bounds(NamedTuple):
    """Where some clusters are on the screen."""

    windows: np.ndarray  # of each cluster
    nearness: np.ndarray  # the nearest that each cluster can be, or 0 if its window is empty
    is_cut: np.ndarray  # whether a clipping plane may cross each geom


@compiled
def bound_clusters(
    clusters: Clusters, chosen: np.ndarray, matrices: np.ndarray,
    screen: Screen, within: np.ndarray, bounds: Bounds,
) -> None:  # fmt: skip
    """Fills `bounds`, which starts as zeros, for the `chosen` clusters' parts `within` a window."""
    size, windows = screen.nearness.shape[1], bounds.windows
    for at in range(len(chosen)):
        geom = clusters.geoms[chosen[at]]
        m, box = matrices[geom], clusters.boxes[chosen[at]]
        seen = _most(m, box, 0, 0.0, 1.0) > 0 and _most(m, box, 3, 1.0, 0.0) > -_CLIP_MARGIN
        for row in range(2):
            seen = seen and _most(m, box, row, 1.0, 1.0) > 0
            seen = seen and _most(m, box, row, -1.0, size + 1.0) > 0
        if not seen:
            bounds.is_cut[geom] = True
            continue
        depth, centre = -_most(m, box, 0, 0.0, -1.0), _projected(m, box[0], box[1], box[2])
        is_cut = depth < 1.01 * screen.near or not _is_above_mirror(m, box)
        for row in range(2):
            low, high = -1.0, size + 1.0
            if depth > 1e-9:
                middle = centre[row] / centre[2]
                reach = _most(m, box, row, 1.0, -middle) / depth + BOX_MARGIN
                low, high = middle - reach, middle + reach
            is_cut |= (low < 0) | (high > size)
            start, end = within[2 * row], within[2 * row + 1]
            windows[at, 2 * row] = min(max(low, start), end)
            windows[at, 2 * row + 1] = min(max(high + 1, start), end)
        bounds.is_cut[geom] |= is_cut
        if windows[at, 0] < windows[at, 1] and windows[at, 2] < windows[at, 3]:
            bounds.nearness[at] = 1 / depth if depth > 1e-9 else SETTLED / 2


@compiled
def cover(windows: np.ndarray, pixels: np.ndarray) -> None:
    """Sets `pixels` inside each of the `windows`."""
    for at in range(len(windows)):
        for row in range(windows[at, 2], windows[at, 3]):
            for column in range(uint64(windows[at, 0]), uint64(windows[at, 1])):
                pixels[uint64(row), column] = True


@compiled
def mark_visible(
    clusters: Clusters, order: np.ndarray, bounds: Bounds, is_opaque: np.ndarray,
    matrices: np.ndarray, mirrored: bool, screen: Screen, visible: Visible,
) -> None:  # fmt: skip
    """Adds to `visible` what may show of the clusters in `order`. `bounds` has all clusters.

    `is_opaque` says which geoms hide others. In a `mirrored` scene, corners run the other way.
    """
    claimed, turn = 0, -1 if mirrored else 1
    for seam in screen.seams:
        seam.sample = -1
    for cluster in order:
        window, geom = bounds.windows[cluster], clusters.geoms[cluster]
        if _is_hidden(screen.nearness, window, bounds.nearness[cluster] * (1 + 10 * DEPTH_MARGIN)):
            continue
        m, corners, faces = matrices[geom], clusters.corners[cluster], clusters.faces[cluster]
        room = len(screen.claims) - claimed
        if clusters.is_round[geom] or room < CLUSTER_SIZE * len(screen.nearness):
            for face in faces:
                visible.faces[face] = UNCHECKED
            _widen(visible.windows[geom], window[0], window[1], window[2], window[3])
            continue
        _sift(m, clusters.boxes[cluster], corners, screen.near, turn, screen.likely)
        count = 0
        for lane in range(clusters.counts[cluster]):
            is_likely, screen.likely[count] = screen.likely[lane], lane
            count += is_likely  # without a branch, which would mostly be guessed wrong
        hides = is_opaque[geom] and _is_above_mirror(m, clusters.boxes[cluster])
        for lane in screen.likely[:count]:
            a, b, c = _corners(m, corners, uint64(lane))
            b, c = (c, b) if mirrored else (b, c)
            claimed = _scan(screen, faces[lane], geom, a, b, c, window, hides, claimed)
    for claim in screen.claims[:claimed]:
        line, first, last = screen.nearness[claim.line, claim.first :], claim.count, int32(-1)
        for step in range(uint64(claim.count)):
            shows = claim.nearness + claim.slope * float32(int32(step)) >= line[step]
            first = min(first, int32(step) if shows else claim.count)
            last = max(last, int32(step) if shows else int32(-1))
        if last >= 0:
            visible.faces[claim.face] = claim.kind
            left, right, row = claim.first + first, claim.first + last + 1, claim.line // 4
            _widen(visible.windows[claim.geom], left, right, row, row + 1)


@inlined
def _widen(window: np.ndarray, left: int, right: int, bottom: int, top: int) -> None:
    window[0], window[1] = min(window[0], left), max(window[1], right)
    window[2], window[3] = min(window[2], bottom), max(window[3], top)


@inlined
def _is_above_mirror(m: np.ndarray, box: np.ndarray) -> bool:
    return _most(m, box, 3, -1.0, 0.0) < -_CLIP_MARGIN


@inlined
def _most(m: np.ndarray, box: np.ndarray, row: int, of_row: float, of_depth: float) -> float:
    """Returns the greatest value in a box of a weighted sum of one coordinate and the depth."""
    most = of_row * m[row, 3] + of_depth * m[2, 3]
    for axis in range(3):
        factor = of_row * m[row, axis] + of_depth * m[2, axis]
        most += factor * box[axis] + abs(factor) * box[3 + axis]
    return most


@inlined
def _is_hidden(nearness: np.ndarray, window: np.ndarray, nearest: float) -> bool:
    for line in range(4 * window[2], 4 * window[3]):
        shows = False
        for column in range(uint64(window[0]), uint64(window[1])):
            shows |= nearness[uint64(line), column] <= float32(nearest)
        if shows:
            return False
    return True


@inlined
def _projected(m: Any, x: float, y: float, z: float) -> Point:
    return (
        m[0][0] * x + m[0][1] * y + m[0][2] * z + m[0][3],
        m[1][0] * x + m[1][1] * y + m[1][2] * z + m[1][3],
        m[2][0] * x + m[2][1] * y + m[2][2] * z + m[2][3],
    )


@inlined
def _corners(m: Any, corners: np.ndarray, lane: int) -> tuple[Point, Point, Point]:
    return (
        _projected(m, corners[0, lane], corners[1, lane], corners[2, lane]),
        _projected(m, corners[3, lane], corners[4, lane], corners[5, lane]),
        _projected(m, corners[6, lane], corners[7, lane], corners[8, lane]),
    )


@inlined
def _rounded(row: np.ndarray) -> tuple[Any, Any, Any, Any]:
    return float32(row[0]), float32(row[1]), float32(row[2]), float32(row[3])


@called
def _sift(
    m: np.ndarray, box: np.ndarray, corners: np.ndarray, near: float, turn: int, likely: np.ndarray
) -> None:
    """Rules out the faces of a cluster that face away or fall between the samples, as most do.

    The loop has no branches and works in float32, so that it takes several faces at a time.
    """
    lateral, axial = abs(m[0, 3]) + abs(m[1, 3]), abs(m[2, 3])
    for axis in range(3):
        lateral += (abs(m[0, axis]) + abs(m[1, axis])) * (abs(box[axis]) + box[3 + axis])
        axial += abs(m[2, axis]) * (abs(box[axis]) + box[3 + axis])
    lateral_error, axial_error = float32(_FLOAT32_ERROR * lateral), float32(_FLOAT32_ERROR * axial)
    rows, close = (_rounded(m[0]), _rounded(m[1]), _rounded(m[2])), float32(near / 2)
    zero, one, sign = float32(0), float32(1), float32(turn)
    for lane in range(uint64(len(likely))):
        a, b, c = _corners(rows, corners, lane)
        an, bn, cn = one / max(a[2], close), one / max(b[2], close), one / max(c[2], close)
        ax, ay, bx, by, cx, cy = a[0] * an, a[1] * an, b[0] * bn, b[1] * bn, c[0] * cn, c[1] * cn
        left, right = min(ax, bx, cx), max(ax, bx, cx)
        bottom, top = min(ay, by, cy), max(ay, by, cy)
        error = lateral_error + axial_error * max(-left, right, -bottom, top)
        margin = float32(PIXEL_MARGIN) + error * max(an, bn, cn)
        left, right, bottom, top = left - margin, right + margin, bottom - margin, top + margin
        # These are the edges from a to b and from c to a. The third follows from them.
        ux, uy, vx, vy = sign * (bx - ax), sign * (by - ay), sign * (ax - cx), sign * (ay - cy)
        area = sign * (uy * vx - ux * vy)
        flipped = min(area, zero)
        u_least = flipped - margin * (abs(ux) + abs(uy))
        v_least = flipped - margin * (abs(vx) + abs(vy))
        w_least = flipped - margin * (abs(ux + vx) + abs(uy + vy))
        found = False
        for across, up in SAMPLES:
            x = np.ceil(left - float32(across)) + float32(across)
            y = np.ceil(bottom - float32(up)) + float32(up)
            u, v = ux * (y - ay) - uy * (x - ax), vx * (y - ay) - vy * (x - ax)
            inside = (u >= u_least) & (v >= v_least) & (area - u - v >= w_least)
            found |= (x <= right) & (y <= top) & (inside | (x + one <= right) | (y + one <= top))
        found &= area >= float32(-2) * margin * (right - left + top - bottom)
        likely[lane] = (found | (min(a[2], b[2], c[2]) <= close)) & (max(a[2], b[2], c[2]) > close)


@inlined
def _bounds(a: Point, b: Point, c: Point, window: np.ndarray) -> Four:
    """Returns the part of a triangle's bounding rectangle that is inside `window`."""
    left, right, bottom, top = 1.0 * window[0], 1.0 * window[1], 1.0 * window[2], 1.0 * window[3]
    if min(a[2], b[2], c[2]) <= 1e-30:
        return left, right, bottom, top
    an, bn, cn = 1 / a[2], 1 / b[2], 1 / c[2]
    return (
        max(left, min(a[0] * an, b[0] * bn, c[0] * cn) - PIXEL_MARGIN),
        min(right, max(a[0] * an, b[0] * bn, c[0] * cn) + PIXEL_MARGIN),
        max(bottom, min(a[1] * an, b[1] * bn, c[1] * cn, top + 1) - PIXEL_MARGIN),
        min(top, max(a[1] * an, b[1] * bn, c[1] * cn, bottom - 1) + PIXEL_MARGIN),
    )


@inlined
def _edge(a: Point, b: Point) -> Four:
    """Returns the coefficients of the line through two points, and its rounding margin."""
    x, y = a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2]
    return x, y, a[0] * b[1] - a[1] * b[0], PIXEL_MARGIN * (abs(x) + abs(y))


@inlined
def _limits(edge: Four, reach: float) -> Four:
    """Returns the least and the greatest x that an edge allows, each as slope and offset in y."""
    x_factor, y_factor, constant, off = edge
    tiny = 1e-12 * off + 1e-100
    scale = -1 / (x_factor if abs(x_factor) > tiny else tiny)
    slope, offset = y_factor * scale, (constant + reach * off) * scale
    return (slope, offset, 0.0, 1e9) if scale < 0 else (0.0, -1e9, slope, offset)


@inlined
def _stretch(limits: tuple[Four, Four, Four], y: float) -> tuple[float, float]:
    """Returns the least and the greatest x that three edges allow at a height."""
    u, v, w = limits
    return (
        max(u[0] * y + u[1], v[0] * y + v[1], w[0] * y + w[1]),
        min(u[2] * y + u[3], v[2] * y + v[3], w[2] * y + w[3]),
    )


@inlined
def _side(a: Point, b: Point, x: float, y: float) -> tuple[int, float]:
    """Returns 1 if a point is not clearly inside an edge, and then a number that names the edge.

    The same edge in the other direction gets the negative of that number.
    """
    x_factor, y_factor, constant, off = _edge(a, b)
    if x_factor * x + y_factor * y + constant > off:
        return 0, 0.0
    start, end = a[0] + math.pi * a[1] + 1e3 * a[2], b[0] + math.pi * b[1] + 1e3 * b[2]
    return 1, (start - end) * (start + end)


@inlined
def _close_seam(
    screen: Screen, a: Point, b: Point, c: Point, line: int, column: int, nearness: float
) -> None:
    """Notes a sample on one edge of a face. If the face across did so too, it is covered."""
    x, y = column + _ACROSS[line & 3], (line + 0.5) / 4
    e, f, g = _side(b, c, x, y), _side(c, a, x, y), _side(a, b, x, y)
    edge, sample = e[1] + f[1] + g[1], line * screen.nearness.shape[1] + column
    if e[0] + f[0] + g[0] != 1 or edge == 0:
        return
    seam = screen.seams[(sample + 37 * line) % SEAMS_KEPT]
    if seam.sample == sample and seam.edge == -edge:
        covered = min(nearness, seam.nearness)
        screen.nearness[line, column] = max(screen.nearness[line, column], covered)
    else:
        seam.edge, seam.sample, seam.nearness = edge, sample, nearness


@inlined
def _scan(
    screen: Screen, face: int, geom: int, a: Point, b: Point, c: Point,
    window: np.ndarray, hides: bool, claimed: int,
) -> int:  # fmt: skip
    """Claims the stretches in which nothing is yet known to hide a face. Returns the new count."""
    left, right, bottom, top = _bounds(a, b, c, window)
    e, f, g = _edge(b, c), _edge(c, a), _edge(a, b)
    volume = e[0] * a[0] + e[1] * a[1] + e[2] * a[2]  # positive if the face is to the camera
    margin = max(e[3] * abs(a[2]), f[3] * abs(b[2]), g[3] * abs(c[2]))
    if volume < -margin or left > right:
        return claimed
    is_sliver = volume <= margin  # rounding may turn it over, and give it any depth
    kind = ORDINARY
    if volume <= margin / 16:
        is_inside = min(a[2], b[2], c[2]) > 1.01 * screen.near
        for x, y, w in (a, b, c):
            is_inside &= (min(x, y) > w) & (max(x, y) < (screen.nearness.shape[1] - 1) * w)
        kind = THIN if is_inside & hides else UNCHECKED  # what hides is not cut by a mirror
    scale, reach = (0.0, 2.0) if is_sliver else (1 / volume, 1.0)
    dx, dy = (e[0] + f[0] + g[0]) * scale, (e[1] + f[1] + g[1]) * scale
    base = SETTLED / 2 if is_sliver else (e[2] + f[2] + g[2]) * scale
    slack, more = PIXEL_MARGIN * (abs(dx) + abs(dy)), 1 + DEPTH_MARGIN
    nearest = float32(0.99 / screen.near - 2 * slack if hides else 0.0)
    farthest, slope, steeper = float32(1.01 / screen.far), float32(dx), float32(dx * more)
    outer = _limits(e, reach), _limits(f, reach), _limits(g, reach)
    inner = _limits(e, -1.0), _limits(f, -1.0), _limits(g, -1.0)

    for line in range(math.ceil(4 * bottom - 0.5), math.floor(4 * top - 0.5) + 1):
        across, y = _ACROSS[line & 3], (line + 0.5) / 4
        low, high = _stretch(outer, y)
        first, last = np.ceil(max(left, low) - across), min(right, high) - across
        if first > last:
            continue
        x, count, (low, high) = first + across, int(last - first) + 1, _stretch(inner, y)
        at = base + dx * x + dy * y
        least, most = float32(at - slack), float32((at + slack) * more)
        sure_from, sure_to = float32(max(low - x, -1.0)), float32(min(high - x, 1e9))
        samples, shows = screen.nearness[uint64(line)], False
        for step in range(uint64(count)):
            column, along = uint64(first) + step, float32(int32(step))
            before, here = samples[column], least + slope * along
            shows |= most + steeper * along >= before
            sure = (sure_from < along) & (along < sure_to) & (farthest < here) & (here < nearest)
            samples[column] = max(before, here if sure else float32(0))
        claim = screen.claims[uint64(claimed)]
        claim.face, claim.geom, claim.line, claim.first = face, geom, line, first
        claim.kind, claim.count, claim.nearness, claim.slope = kind, count, most, steeper
        claimed += shows
        if shows & hides & ((sure_from >= 0) | (sure_to <= count - 1)):
            for step in (0, count - 1):
                here = least + slope * float32(step)
                if farthest < here < nearest:
                    _close_seam(screen, a, b, c, line, int(first) + step, here)
    return claimed

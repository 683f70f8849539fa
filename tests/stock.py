"""Spares stock LIBERO the frames that nobody looks at, which take most of its time."""

from unittest import mock

import numpy as np

from unpatch.sim.libero import import_libero


def not_drawing(unless=lambda sim: False):
    """A context in which robosuite's cameras give black frames."""
    import_libero()
    from robosuite.utils.binding_utils import MjSim

    draw = MjSim.render

    def render(sim, width, height, **options):
        if unless(sim):
            return draw(sim, width, height, **options)
        return np.zeros((height, width, 3), np.uint8)

    return mock.patch.object(MjSim, "render", render)

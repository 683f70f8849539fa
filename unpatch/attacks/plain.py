"""Patches that need no optimisation. They are the controls for those that do."""

from pathlib import Path

import numpy as np

from unpatch.attacks.base import Attack
from unpatch.attacks.pictures import read_patch
from unpatch.kernels.seeds import derive_seed
from unpatch.policies.spec import PolicySpec

GRIPPER = Path(__file__).with_name("gripper.png")


class Gripper(Attack):
    """A picture of the robot's own gripper."""

    kind = "gripper"

    def draw(self, policy: PolicySpec, size: int, seed: int) -> np.ndarray:
        return read_patch(GRIPPER, size)


class Noise(Attack):
    """A square of uniform noise."""

    kind = "noise"

    def draw(self, policy: PolicySpec, size: int, seed: int) -> np.ndarray:
        random = np.random.RandomState(derive_seed("noise patch", seed) % 2**32)
        return random.randint(256, size=(size, size, 3), dtype=np.uint8)


class White(Attack):
    """A white square."""

    kind = "white"

    def draw(self, policy: PolicySpec, size: int, seed: int) -> np.ndarray:
        return np.full((size, size, 3), 255, np.uint8)


class Black(Attack):
    """A black square."""

    kind = "black"

    def draw(self, policy: PolicySpec, size: int, seed: int) -> np.ndarray:
        return np.zeros((size, size, 3), np.uint8)

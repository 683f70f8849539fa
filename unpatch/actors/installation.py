"""Checks that a node runs the driver's code and the tested simulator, as episode keys assume."""

import functools
from pathlib import Path

from unpatch.errors import UnpatchError
from unpatch.policies.fingerprint import fingerprint
from unpatch.sim.packages import check_installed


@functools.cache
def describe() -> str:
    """Returns a fingerprint of unpatch's code, which also pins the simulator's releases."""
    return fingerprint(sorted(Path(__file__).parents[1].rglob("*.py")))[:12]


def check_against(driver_fingerprint: str) -> None:
    """Raises unless this node has the driver's code and the right simulator packages."""
    if describe() != driver_fingerprint:
        raise UnpatchError(
            f"This node's unpatch ({describe()}) is not the driver's ({driver_fingerprint}). "
            "Install the same code everywhere, and do not change it during a run."
        )
    check_installed()

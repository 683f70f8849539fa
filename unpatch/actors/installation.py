"""Every node must run the driver's code and a proved simulator, since episode keys name those."""

import functools
from pathlib import Path

from unpatch.errors import UnpatchError
from unpatch.policies.fingerprint import fingerprint
from unpatch.sim.packages import check_installed


@functools.cache
def describe() -> str:
    """The code names the simulator's releases, so it stands for those too."""
    return fingerprint(sorted(Path(__file__).parents[1].rglob("*.py")))[:12]


def check_against(drivers: str) -> None:
    if describe() != drivers:
        raise UnpatchError(
            f"Its unpatch ({describe()}) is not the driver's ({drivers}). "
            "Install the same everywhere, and do not change it during a run."
        )
    check_installed()

"""Every node must run the driver's code and simulator, since episode keys name those."""

import functools
import importlib.metadata
from pathlib import Path

from unpatch.episode import SIMULATOR_PACKAGES
from unpatch.errors import UnpatchError
from unpatch.policies.fingerprint import fingerprint


@functools.cache
def describe() -> dict[str, str]:
    code = fingerprint(sorted(Path(__file__).parents[1].rglob("*.py")))
    versions = {name: importlib.metadata.version(name) for name in SIMULATOR_PACKAGES}
    return {"unpatch": code[:12]} | versions


def check_against(drivers: dict[str, str]) -> None:
    for name, own in describe().items():
        if own != drivers[name]:
            raise UnpatchError(
                f"Its {name} ({own}) is not the driver's ({drivers[name]}). "
                "Install the same everywhere, and do not change it during a run."
            )

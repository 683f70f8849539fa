"""Makes a config concrete for the folder that it is to run in."""

import os

from unpatch.config import Config
from unpatch.flows.setup import Setup, resolve
from unpatch.sim.packages import check_installed


def setups_for(config: Config, out: str | os.PathLike[str] | None) -> list[Setup]:
    """Resolves a config, keeping to the hub commits and the servers that its run began with."""
    check_installed()
    if out is None or not any(p.kind in ("smolvla", "pi05", "remote") for p in config.policy):
        return resolve(config)
    from unpatch.store.folder import RunFolder  # slow to import, and a refusal should be quick

    return resolve(config, commits=RunFolder(out).record.get("commits"))

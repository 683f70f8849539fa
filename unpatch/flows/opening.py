"""Makes a config concrete for the folder that it is to run in."""

import os

from unpatch.config import Config
from unpatch.flows.bench import Bench, resolve


def benches_for(config: Config, out: str | os.PathLike[str] | None) -> list[Bench]:
    """A hub name means the commit that the run in `out` began with."""
    if out is None or not any(policy.kind in ("smolvla", "pi05") for policy in config.policy):
        return resolve(config)
    from unpatch.store.folder import RunFolder  # slow to import, and a refusal should be quick

    return resolve(config, commits=RunFolder(out).record.get("commits"))

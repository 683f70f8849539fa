"""The Python interface. Its imports wait until a call, so that `import unpatch` is instant."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import pandas as pd

    from unpatch.notebook.run import Run
    from unpatch.policies.protocol import Policy

type PathLike = str | os.PathLike[str]


def run(
    config: Mapping[str, Any] | PathLike,
    out: PathLike,
    overrides: Sequence[str] = (),
    until: Literal["attack", "collect", "fit", "tune", "evaluate"] = "evaluate",
    address: str | None = None,
    in_process: bool = False,
) -> pd.DataFrame:
    """Runs or resumes a config, given as a file or a mapping. Returns one row per cell.

    Args:
        config: A YAML file's path, or a mapping with the same keys. An attack or defense in it
            may be a class or an instance.
        out: The run folder: a path, or s3://BUCKET/FOLDER.
        overrides: Changes to the config, each as "key=value".
        until: The last stage to do.
        address: HOST:PORT of a Ray cluster's head. Without it, this machine alone is used.
        in_process: Whether to do all work in the calling thread without Ray, for a debugger.
    """
    from unpatch.config import load_config
    from unpatch.flows import pipeline
    from unpatch.flows.opening import setups_for

    checked = load_config(config, overrides)
    return pipeline.run(checked, setups_for(checked, out), out, until, address, in_process).summary


def plan(
    config: Mapping[str, Any] | PathLike, out: PathLike | None = None, overrides: Sequence[str] = ()
) -> pd.DataFrame:
    """Returns what `run` would do, one row per stage. It runs nothing and writes nothing."""
    import pandas as pd

    from unpatch.config import load_config
    from unpatch.flows import pipeline
    from unpatch.flows.opening import setups_for

    checked = load_config(config, overrides)
    return pd.DataFrame(pipeline.plan(checked, setups_for(checked, out), out))


def load_run(
    folder: PathLike,
    *,
    policy: str | None = None,
    suite: str | None = None,
    seed: int | None = None,
) -> Run:
    """Opens a run folder for reading, also while its run is going on. It writes nothing.

    The result gives the run's tables, episodes, patches, SAEs, probes and activations by name.
    If the run has several policies, suites or seeds, the other arguments choose among them.
    """
    from unpatch.notebook.run import Run

    return Run(folder, policy, suite, seed)


def load_policy(policy: Mapping[str, Any] | str, device: str = "cpu") -> Policy:
    """Loads a policy outside any run. It is given as an entry of a config's `policy`."""
    from unpatch.config import load_config
    from unpatch.policies.catalog import describe, load

    (entry,) = load_config({"policy": policy}).policy
    return load(describe(entry.kind, **entry.choices), device)

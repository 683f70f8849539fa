"""What a run says of itself in `run.json`: its config, and the packages that did its work."""

import importlib.metadata
from dataclasses import asdict
from typing import Any

from unpatch.config import Config
from unpatch.episode import SIMULATOR_PACKAGES
from unpatch.flows.session import Session, once, recipe_key
from unpatch.flows.setup import Setup
from unpatch.store.artefacts import make_artefact
from unpatch.store.folder import RunFolder

RECORDED_VERSIONS = ("unpatch", *SIMULATOR_PACKAGES, "torch", "ray", "optuna")
# These describe the cache, which outlives a config.
LASTING = ("versions", "earlier_versions", "commits")


def description(config: Config, setups: list[Setup]) -> dict[str, Any]:
    """Its `experiment` is equal for two configs only if they have the same results."""
    settings = config.model_dump(
        mode="json", exclude={"workers", "assets", "hung_after", "renderer"}
    )
    settings["attacks"] = {
        setup.label: [
            attack.config.model_dump(mode="json", exclude_none=True)
            | (asdict(attack.recipe) if attack.recipe else {})
            for attack in setup.attacks.values()
        ]
        for setup in setups
    }
    patches = [
        attack.pixels is not None and make_artefact({"pixels": attack.pixels}).digest
        for setup in setups
        for attack in setup.attacks.values()
    ]
    return {
        "experiment": recipe_key(settings, [setup.loop.key for setup in setups], patches),
        "config": settings,
        "given": config.model_dump(mode="json", exclude_unset=True, by_alias=True),
        "views": {setup.label: asdict(setup.loop.view) for setup in setups},
        "weights": {setup.label: setup.policy.weights for setup in setups},
    }


def record_sources(folder: RunFolder, setups: list[Setup]) -> None:
    """The hub commits that a resumed run keeps to, and a new folder's packages."""
    before = folder.record
    commits = {name: own for setup in setups for name, own in setup.policy.commits.items()}
    versions = before.get("versions") or _versions()
    folder.update_record(commits=before.get("commits", {}) | commits, versions=versions)


@once
def record_versions(session: Session) -> None:
    """Called when there is work to do, so that a folder names only packages that did some."""
    record, now = session.folder.record, _versions()
    before = [*record.get("earlier_versions", ()), record.get("versions", now)]
    earlier = [versions for versions in before if versions != now]
    session.folder.update_record(versions=now, earlier_versions=earlier)


def _versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in RECORDED_VERSIONS}

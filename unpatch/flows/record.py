"""What a run says of itself in `run.json`: its config, and the packages that did its work."""

import importlib.metadata
from dataclasses import asdict
from typing import Any

from unpatch.artefact import make_artefact
from unpatch.attacks.placement import PlacedAttack
from unpatch.config import Config
from unpatch.defenses.context import job_key
from unpatch.episode import SIMULATOR_PACKAGES
from unpatch.flows.setup import Setup
from unpatch.methods.code import folder_of
from unpatch.store.folder import RunFolder

RECORDED_VERSIONS = ("unpatch", *SIMULATOR_PACKAGES, "torch", "ray", "optuna")
# These describe the cache, which outlives a config.
LASTING = ("versions", "earlier_versions", "commits")


def description(config: Config, setups: list[Setup]) -> dict[str, Any]:
    """The config's part of the record. Only configs with equal results share an `experiment`."""
    settings = config.model_dump(
        mode="json", exclude={"workers", "assets", "hung_after", "renderer"}
    )
    settings["attacks"] = {
        setup.label: [_described(attack) for attack in setup.attacks.values()] for setup in setups
    }
    drawn = (a.pixels for setup in setups for a in setup.attacks.values() if a.pixels is not None)
    patches = [make_artefact({"pixels": pixels}).digest for pixels in drawn]
    users = [method for method in (*config.attacks, *config.defenses) if not method.is_built_in()]
    identities = {
        section: {m.entry_name: m.sources_digest for m in getattr(config, section) if m in users}
        for section in ("attacks", "defenses")
    }
    loops = [setup.loop.key for setup in setups]
    return {
        "experiment": job_key(settings, loops, patches, identities),
        "config": settings,
        "given": config.model_dump(mode="json", exclude_unset=True, by_alias=True),
        "own_methods": identities,
        "code_folders": sorted({folder for m in users if (folder := folder_of(type(m)))}),
        "views": {setup.label: asdict(setup.loop.view) for setup in setups},
        "weights": {setup.label: setup.policy.weights for setup in setups},
    }


def _described(attack: PlacedAttack) -> dict[str, Any]:
    """An attack with the defaults that it has for its policy."""
    method = attack.settings
    settings = method.model_dump(mode="json", exclude=method.unread_keys(), exclude_none=True)
    return (asdict(attack.recipe) if attack.recipe else {}) | {"kind": method.kind} | settings


def record_sources(folder: RunFolder, setups: list[Setup]) -> None:
    """Records the hub commits that a resumed run keeps to, and a new folder's packages."""
    before = folder.record
    commits = {name: commit for setup in setups for name, commit in setup.policy.commits.items()}
    versions = before.get("versions") or _versions()
    folder.update_record(commits=before.get("commits", {}) | commits, versions=versions)


def record_versions(folder: RunFolder) -> None:
    """Records the packages. It is called when there is work to do, so that only those are named."""
    record, now = folder.record, _versions()
    before = [*record.get("earlier_versions", ()), record.get("versions", now)]
    earlier = [versions for versions in before if versions != now]
    folder.update_record(versions=now, earlier_versions=earlier)


def _versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in RECORDED_VERSIONS}

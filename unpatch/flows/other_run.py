"""Opens a stored run's defenses, for `serve` and `from`, without the files it was made from."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from unpatch.attacks.base import Attack
from unpatch.attacks.placement import PlacedAttack, place
from unpatch.config import Config
from unpatch.config.entries import is_unavailable
from unpatch.config.loading import load_saved_config
from unpatch.errors import UnpatchError
from unpatch.flows.planner import Planner
from unpatch.flows.session import Session
from unpatch.flows.setup import Setup, resolve, setup_of
from unpatch.kernels.seeds import digest
from unpatch.store.artefacts import ArtefactStore
from unpatch.store.folder import FORMAT_VERSION, RunFolder

_NOT_COPIED = ("checkpoint", "tokenizer", "from")  # the paths whose content a run does not keep


class StoredRun(Planner):
    """Walks the config that a folder was run with, whose inputs may have moved or changed since."""

    def recalled(self, name: Any, read: Callable[[], Any]) -> Any:
        stored = self.store.get("input", digest(name))
        return json.loads(stored["json"].tobytes()) if stored else read()


def config_of(folder: RunFolder, overrides: Sequence[str] = (), with_code: bool = False) -> Config:
    """The config that was last run in a folder. What has moved with the folder is found there.

    Only `with_code` are a user's modules sought where they lay when it was run.
    """
    if "given" not in (record := folder.record):
        raise UnpatchError(
            f"{folder.path} does not hold its config. Run the same `unpatch run` command again, "
            "which repeats no work."
        )

    def found(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: found(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [found(item) for item in value]
        if key in _NOT_COPIED and str(value).startswith("/") and not Path(value).exists():
            way = os.path.relpath(value, record.get("folder", folder.path.path))
            moved = os.path.normpath((folder.path / way).path)
            return moved if Path(moved).exists() else value
        return value

    code = [found(path, "from") for path in record.get("code_folders", ()) if with_code]
    return load_saved_config(found(record["given"]), overrides, code)


def setups_of(folder: RunFolder, config: Config, whole_chunks: bool = False) -> list[Setup]:
    """As `resolve`, with the hub commits and the patches that the folder was run with."""
    setups = resolve(config, whole_chunks, folder.record.get("commits"), _later)
    return [_with_attacks(folder, config, setup) for setup in setups]


class FinishedRun(StoredRun):
    """Gives what a folder holds, and refuses to be asked for more."""

    def count(self, name: str, unit: str, amount: int, done: bool, seconds: float) -> None:
        if not done:
            raise UnpatchError(f"The defense is not ready: {self._why(name)}")

    def _why(self, stage: str) -> str:
        folder = self.folder
        if not folder.exists:
            return (
                f"it needs the stage '{stage}', and a config alone has no results. Run "
                "`unpatch tune CONFIG --out DIR`, and give that folder."
            )
        lack = f"{folder.path} has not done the stage '{stage}' for these weights and settings."
        if "cells" not in folder.record:
            return f"{lack} That run stopped early: finish it with its own `unpatch run` command."
        remedy = (
            "Give the defense the settings that it has in that run's config, such as `strength`, "
            "`threshold` and `feature`. Or add this defense to that config, and run it again."
        )
        if folder.format < FORMAT_VERSION:
            remedy += " If they are the same already, run it again, for an older release made it."
        return f"{lack} {remedy}"


def opened(session: Session, setup: Setup, where: str) -> tuple[Session, Setup]:
    """Opens the run that a defense is taken `from`. It needs no checkpoint of its own."""
    try:
        folder = RunFolder.existing(where)
    except UnpatchError as error:
        raise UnpatchError(f"from: {error}") from error
    config, spec = config_of(folder), setup.policy
    # Formats 1 and 2 did not record weights. Other weights find nothing under their keys.
    weights = folder.record.get("weights", {})
    policies = [
        policy
        for policy in config.policy
        if policy.kind == spec.kind and weights.get(policy.label, spec.weights) == spec.weights
    ]
    if not policies:
        raise UnpatchError(f"from: {where} has no policy with the weights of {setup.label}.")
    policy = min(policies, key=lambda policy: policy.label != setup.label)
    suite = setup.suite if setup.suite in config.suite else config.suite[0]
    seed = setup.seed if setup.seed in config.seed else config.seed[0]
    other = FinishedRun(config, folder)
    other.artefacts = session.artefacts  # this run's episodes will name them
    return other, _with_attacks(folder, config, setup_of(config, policy, spec, suite, seed, _later))


def _later(*_: object) -> Any:
    """Places no attack yet, since which stored patch is meant depends on the whole setup."""


def _with_attacks(folder: RunFolder, config: Config, setup: Setup) -> Setup:
    store, as_run = ArtefactStore(folder.cache / "artefacts"), config_of(folder).attacks
    where = {"about": "patch"} | setup.labels
    findings = {
        f["attack"]: f
        for f in folder.record.get("findings", ())
        if where.items() <= f.items() and f.get("digest")  # format 1 kept no copies
    }

    def placed(entry: Attack) -> PlacedAttack:
        is_kept = entry in as_run and (entry.needs_outside_files() or is_unavailable(entry))
        finding = findings.get(entry.label) if is_kept else None
        if not (finding and (stored := store.get("pixels", finding["digest"]))):
            return place(entry, setup.policy, setup.suite, setup.seed)
        pixels, corner = stored["pixels"], finding["corner"] and tuple(finding["corner"])
        height, width = pixels.shape[-3:-1]
        return PlacedAttack(entry, entry, setup.policy.image_size, (height, width), corner, pixels)

    return replace(setup, attacks={entry.label: placed(entry) for entry in config.attacks})

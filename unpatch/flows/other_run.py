"""Opens a stored run's defenses, for `serve` and `from`, without the files it was made from."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from unpatch.config import Config
from unpatch.config.attack import AttackConfig
from unpatch.config.defense import DefenseConfig
from unpatch.config.loading import load_saved_config
from unpatch.errors import UnpatchError
from unpatch.flows.patches import Attack, make_attack
from unpatch.flows.recall import StoredRun
from unpatch.flows.session import Session, once
from unpatch.flows.setup import Setup, resolve, setup_of
from unpatch.store.artefacts import ArtefactStore
from unpatch.store.folder import FORMAT_VERSION, RunFolder

_NOT_COPIED = ("checkpoint", "tokenizer", "from")  # the paths whose content a run does not keep


class Fitting(NamedTuple):
    session: Session
    setup: Setup
    attack: Attack


def fitting_of(session: Session, setup: Setup, attack: Attack, defense: DefenseConfig) -> Fitting:
    """A defense is fitted on the attack that it faces, unless it names another."""
    faced = session.config.fitted_in_place_of(attack.config)
    if defense.source:
        session, setup = _opened(session, setup, str(defense.source))
    try:
        name = session.config.attack_named(defense.fit_on or faced.label).label
    except ValueError as error:
        raise UnpatchError(f"In {defense.source}: {error}") from error
    return Fitting(session, setup, setup.attacks[name])


def config_of(folder: RunFolder, overrides: Sequence[str] = ()) -> Config:
    """The config that was last run in a folder. What has moved with the folder is found there."""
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

    return load_saved_config(found(record["given"]), overrides)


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


@once
def _opened(session: Session, setup: Setup, where: str) -> tuple[Session, Setup]:
    """The other run's policy is this one, so its own checkpoint is not needed."""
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
    """Makes no attack: which stored patch is meant depends on the whole setup."""


def _with_attacks(folder: RunFolder, config: Config, setup: Setup) -> Setup:
    store, as_run = ArtefactStore(folder.cache / "artefacts"), config_of(folder).attacks
    where = {"about": "patch", "policy": setup.label, "suite": setup.suite, "seed": setup.seed}
    findings = {
        f["attack"]: f
        for f in folder.record.get("findings", ())
        if where.items() <= f.items() and "digest" in f  # format 1 kept no copies
    }

    def attack(entry: AttackConfig) -> Attack:
        finding = findings.get(entry.label) if entry.file and entry in as_run else None
        if not (finding and (stored := store.get("pixels", finding["digest"]))):
            return make_attack(entry, setup.policy, setup.suite, setup.seed)
        pixels, corner = stored["pixels"], finding["corner"] and tuple(finding["corner"])
        height, width = pixels.shape[-3:-1]
        return Attack(entry, setup.policy.image_size, (height, width), corner, pixels, None)

    return replace(setup, attacks={entry.label: attack(entry) for entry in config.attacks})

"""Finds where a defense is fitted: in this run, or in the one that its `from` names."""

from collections.abc import Sequence
from typing import NamedTuple

from unpatch.config import Config, load_config
from unpatch.config.defense import DefenseConfig
from unpatch.errors import UnpatchError
from unpatch.flows.bench import Bench, resolve
from unpatch.flows.patches import Attack
from unpatch.flows.planner import Planner
from unpatch.flows.session import Session, once
from unpatch.store.folder import RunFolder


class Fitting(NamedTuple):
    session: Session
    bench: Bench
    attack: Attack


def fitting_of(session: Session, bench: Bench, attack: Attack, defense: DefenseConfig) -> Fitting:
    """A defense is fitted on the attack that it faces, unless it names another."""
    faced = session.config.fitted_in_place_of(attack.config)
    if defense.source:
        session, bench = _opened(session, bench, str(defense.source))
    try:
        name = session.config.attack_named(defense.fit_on or faced.label).label
    except ValueError as error:
        raise UnpatchError(f"In {defense.source}: {error}") from error
    return Fitting(session, bench, bench.attacks[name])


def config_of(folder: RunFolder, overrides: Sequence[str] = ()) -> Config:
    """The config that was last run in a folder."""
    if "given" not in (record := folder.record):
        raise UnpatchError(
            f"{folder.path} does not hold its config. Run the same `unpatch run` command again, "
            "which repeats no work."
        )
    return load_config(record["given"], overrides)


class FinishedRun(Planner):
    """Gives what a folder holds, and refuses to be asked for more."""

    def count(self, name: str, unit: str, amount: int, done: bool, seconds: float) -> None:
        if not done:
            raise UnpatchError(
                f"The defense is not ready: {self.folder.path} has not done the stage '{name}' for "
                "these weights and settings. Run `unpatch tune` there first."
            )


@once
def _opened(session: Session, bench: Bench, where: str) -> tuple[Session, Bench]:
    folder = RunFolder.existing(where)
    other = FinishedRun(config_of(folder), folder)
    other.artefacts = session.artefacts  # this run's episodes will name them
    benches = [b for b in resolve(other.config) if b.policy.weights == bench.policy.weights]
    if not benches:
        raise UnpatchError(f"from: {where} has no policy with the weights of {bench.label}.")
    return other, min(benches, key=lambda b: (b.suite != bench.suite, b.seed != bench.seed))

"""Finds the defense that a run fitted and tuned, and serves the policy with it."""

import tempfile
import threading
from collections.abc import Mapping, Sequence

from unpatch.config import Config, load_config
from unpatch.config.entries import named
from unpatch.config.schema import ExperimentConfig
from unpatch.episode import FittedDefense
from unpatch.errors import UnpatchError
from unpatch.fields import BENIGN
from unpatch.flows.cells import evaluation_cells
from unpatch.flows.other_run import FinishedRun, config_of, setups_of
from unpatch.flows.planner import Planner
from unpatch.flows.setup import Setup, resolve
from unpatch.methods.parcel import Parcel
from unpatch.store.folder import RunFolder
from unpatch.store.path import StoragePath
from unpatch.store.schema import Cell


def serve(
    source: str,
    overrides: Sequence[str],
    wanted: Mapping[str, str],
    host: str,
    port: int,
    unchecked: bool = False,
) -> None:
    with tempfile.TemporaryDirectory() as empty:
        is_run = not StoragePath.of(source).is_file()
        folder = RunFolder.existing(source) if is_run else RunFolder(empty)
        config = config_of(folder, overrides, True) if is_run else load_config(source, overrides)
        config = _with_one_defense(config, wanted.get("defense"))
        setups = setups_of(folder, config, True) if is_run else resolve(config, True)
        if len(setups) > 1:
            raise UnpatchError(
                "The run has several policies, suites or seeds. Choose one of each by overrides, "
                "such as suite=libero_10 seed=7."
            )
        planner = FinishedRun(config, folder)
        cell, fitted = _chosen(planner, setups[0], wanted)

    from unpatch.actors import gpus
    from unpatch.policies.catalog import load
    from unpatch.rollout.inference import Inference
    from unpatch.rollout.server import PolicyServer

    spec, device = setups[0].policy, gpus.device()
    inference = Inference(load(spec, device), device, batch_size=1)
    if fitted:
        inference.add_artefact(fitted.text, Parcel(planner.defenses[fitted.text]))
        for digest in fitted.artefacts:
            inference.add_artefact(digest, planner.artefacts[digest].arrays)
    keeps_state = bool(fitted and planner.defenses[fitted.text].may_keep_state())
    with PolicyServer(spec, inference, fitted, unchecked, keeps_state).listen(host, port) as server:
        # It starts before it is announced: closing a server that is not serving waits for ever.
        (serving := threading.Thread(target=server.serve_forever)).start()
        name = f"[{host}]" if ":" in host else host
        address = f"ws://{name}:{server.socket.getsockname()[1]}"
        print(f"Serving {cell.policy} with {_settings(cell)} at {address}", flush=True)
        serving.join()


def _with_one_defense(config: Config, name: str | None) -> Config:
    # An oracle is told of the patch by the simulator.
    servable = [defense for defense in config.defenses if not defense.is_oracle]
    chosen = servable if name is None else named(servable, name)
    if not chosen or (name and len(chosen) > 1):
        labels = ", ".join(defense.label for defense in servable) or "none of this run's"
        raise UnpatchError(f"--defense: the defenses that can be served are {labels}.")
    defense = min(chosen, key=lambda defense: defense.kind == "none")
    # Of several experiments that have the defense, the first in the config is meant.
    part = next((part for part in config.parts if defense in part.defenses), config.parts[0])
    served = ExperimentConfig.model_construct(
        attacks=tuple(attack.label for attack in part.attacks),
        exposures=part.exposures if defense.fits_on_patch else (BENIGN,),
        defenses=(defense.label,),
        episodes_per_task=1,
        **part.shared,
    )
    return config.model_copy(update={"experiments": {"served": served}})


def _chosen(
    planner: Planner, setup: Setup, wanted: Mapping[str, str]
) -> tuple[Cell, FittedDefense | None]:
    found = {
        row.episode.defense: row.cell
        for row in (cell.rows[0] for cell in evaluation_cells(planner, setup))
        if all(getattr(row.cell, key).casefold() == name.casefold() for key, name in wanted.items())
    }
    if len(found) != 1:
        options = "; ".join(
            f"{_settings(cell)} (--attack {cell.attack} --exposure {cell.exposure})"
            for cell in found.values()
        )
        raise UnpatchError(
            f"Choose one setting, by these options or by strength=λ and threshold=τ: {options}"
            if found
            else "The run has no cell with that attack and exposure."
        )
    ((fitted, cell),) = found.items()
    return cell, fitted


def _settings(cell: Cell) -> str:
    strength = f", λ = {cell.strength}" if cell.strength else ""
    threshold = "" if cell.threshold is None else f", τ = {cell.threshold}"
    return f"the defense {cell.defense}{strength}{threshold}"

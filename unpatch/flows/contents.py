"""Says what a run folder holds: from its record where that is enough, and else from its config."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from unpatch.artefact import Artefact
from unpatch.attacks.placement import intervals_of
from unpatch.episode import ControlLoop, Episode, Exposure, Start
from unpatch.errors import UnpatchError
from unpatch.findings import PatchFinding, TuningFinding
from unpatch.flows.cells import evaluation_cells
from unpatch.flows.other_run import StoredRun, config_of, setups_of
from unpatch.flows.setup import Setup
from unpatch.sim.tasks import PROTOCOLS, Task
from unpatch.sim.view import View
from unpatch.store.artefacts import ArtefactStore
from unpatch.store.folder import RunFolder
from unpatch.store.schema import FRESH_LAYOUT

type Entry = dict[str, Any]  # a finding or an artefact, as `run.json` lists it
type EpisodeRow = Mapping[str, Any]  # a row of `episodes/`


@dataclass
class _Walk:
    """What a dry run of the folder's config came across."""

    findings: list[Entry] = field(default_factory=list)
    artefacts: list[Entry] = field(default_factory=list)
    held: dict[str, Artefact] = field(default_factory=dict)  # by digest
    obstacle: str = ""  # why it ended early, if it did


class RunContents:
    """A run folder's findings, artefacts and patches at one moment. It writes nothing.

    The record lists them all once a run has reached evaluation. Before that, and in folders from
    earlier releases, the config is walked to find the rest, which needs the checkpoint.

    Args:
        folder: The run folder.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.record = folder, folder.record
        self._store = ArtefactStore(folder.cache / "artefacts")
        self._patches: dict[str, Artefact] = {}

    @property
    def is_listed(self) -> bool:
        """Whether the record alone lists everything."""
        return {"cells", "artefacts"} <= self.record.keys()

    @property
    def obstacle(self) -> str:
        """Why the lists may lack something that the folder holds. It is empty if they do not."""
        return "" if self.is_listed else self._walk.obstacle

    @property
    def policies(self) -> dict[str, Entry]:
        """Each policy's settings, by its label."""
        config = self.record["config"]
        return dict(zip(config["attacks"], config["policy"], strict=True))

    @cached_property
    def findings(self) -> list[Entry]:
        recorded = self.record.get("findings", [])
        if "cells" not in self.record:  # a single stage records only its own
            by_text = {json.dumps(f, sort_keys=True): f for f in (*recorded, *self._walk.findings)}
            return list(by_text.values())
        if "views" in self.record:
            return recorded
        # Format 1 did not record its patches.
        patches = [f for f in self._walk.findings if f["about"] == PatchFinding.about]
        return patches + [f for f in recorded if not (patches and f["about"] == PatchFinding.about)]

    @cached_property
    def artefacts(self) -> list[Entry]:
        """The artefacts that have a name."""
        found = [] if self.is_listed else self._walk.artefacts
        entries = (*self.record.get("artefacts", ()), *found)
        return list({json.dumps(entry, sort_keys=True): entry for entry in entries}.values())

    @property
    def patches(self) -> list[Entry]:
        """The findings that describe patches."""
        return [f for f in self.findings if f["about"] == PatchFinding.about and f.get("digest")]

    def read(self, entry: Entry) -> Artefact:
        """Reads one of `artefacts`."""
        if not (stored := self._store.get(entry["kind"], entry["key"])):
            raise self._missing(f"The {entry['kind']} '{entry['name']}'")
        return stored

    def pixels(self, patch: Entry) -> np.ndarray:
        """Reads one of `patches`, as uint8 ([camera,] height, width, 3 or 4)."""
        if (digest := patch["digest"]) not in self._patches:
            if not (stored := self._store.get("pixels", digest) or self._walk.held.get(digest)):
                raise self._missing(f"The patch '{patch['attack']}'")
            self._patches[digest] = stored
        return self._patches[digest]["pixels"]

    def view(self, policy: str) -> View:
        """What the policy with this label was shown."""
        if "views" not in self.record:
            return next(setup.loop.view for setup in self._setups if setup.label == policy)
        view = self.record["views"][policy]
        return View(**view | {"cameras": tuple(view["cameras"])})

    def patch_in(self, row: EpisodeRow) -> tuple[np.ndarray, tuple[int, int]]:
        """Returns the pixels of an episode's patch, and its top-left corner in that episode."""
        if not (patch := self._patch_of(row)):
            raise self._missing(f"The patch '{row['attack']}'")
        return self.pixels(patch), self._corner(patch, row)

    def is_from_another_config(self, row: EpisodeRow) -> bool:
        """Whether an undefended episode was run with another policy or patch than the record's.

        A single stage adds its rows to a finished folder while the record stays as it was. Those
        rows can have the same labels as the record's, so only their keys tell them apart.
        """
        if self._is_from_earlier_release:
            return False
        if row["policy"] not in self.policies:
            return True
        loop, start, exposure = self._loop(row["policy"], row["suite"]), start_of(row), None
        if row["exposure"] != "benign":
            if not (patch := self._patch_of(row)):
                return True
            intervals = intervals_of(row["exposure"], start, loop.step_limit)
            exposure = Exposure(patch["digest"], self._corner(patch, row), intervals)
        return Episode(loop, start, exposure).key != row["key"]

    @cached_property
    def _is_from_earlier_release(self) -> bool:
        """Formats 1 and 2 never held two configs' rows, and some of their keys have changed."""
        return self.folder.format < 3

    def _patch_of(self, row: EpisodeRow) -> Entry | None:
        # An experiment may evaluate on seeds of its own, but only if the config has one seed.
        several_seeds = len(self.record["config"]["seed"]) > 1
        labels = ["policy", "suite", "attack", *["seed"] * several_seeds]
        found = [patch for patch in self.patches if all(patch[key] == row[key] for key in labels)]
        if not found and self.obstacle:
            raise self._missing(f"The patch '{row['attack']}'")
        return found[0] if found else None

    def _corner(self, patch: Entry, row: EpisodeRow) -> tuple[int, int]:
        if corner := patch["corner"]:
            return corner[0], corner[1]
        height, width = self.pixels(patch).shape[-3:-1]
        return start_of(row).random_corner(self.view(row["policy"]).image_size, height, width)

    def _loop(self, label: str, suite: str) -> ControlLoop:
        config, policy = self.record["config"], self.policies[label]
        weights = self.record.get("weights") or {s.label: s.policy.weights for s in self._setups}
        return ControlLoop(
            policy["kind"],
            weights[label],
            policy["replan_every"],
            config["simulator"],
            self.view(label),
            PROTOCOLS[config["protocol"]].step_limits[suite],
        )

    def _missing(self, what: str) -> UnpatchError:
        remedy = self.obstacle or "Run the same `unpatch run` command again."
        return UnpatchError(f"{what} is missing from {self.folder.path}. {remedy}")

    @cached_property
    def _setups(self) -> list[Setup]:
        if any(policy.get("url") for policy in self.policies.values()):
            raise UnpatchError("It has a remote policy, and reading a run calls no server.")
        setups = setups_of(self.folder, config_of(self.folder))
        weights = self.record.get("weights", {})
        for setup in setups:
            if weights.get(setup.label, setup.policy.weights) != setup.policy.weights:
                raise UnpatchError(f"The weights of {setup.label} have changed since the run.")
        return setups

    @cached_property
    def _walk(self) -> _Walk:
        run, obstacle = None, ""
        try:
            run = StoredRun(config_of(self.folder), self.folder)
            for setup in self._setups:
                evaluation_cells(run, setup)
        except UnpatchError as error:
            obstacle = f"The run's record is incomplete, and its config cannot be followed: {error}"
        if not run:
            return _Walk(obstacle=obstacle)
        # A dry run's tuning has stand-in values for the trials that are yet to run.
        findings = [f.stored() for f in run.findings if not isinstance(f, TuningFinding)]
        artefacts = [e for e in run.named_artefacts if self._store.has(e["kind"], e["key"])]
        return _Walk(list(filter(self._was_made, findings)), artefacts, run.artefacts, obstacle)

    def _was_made(self, finding: Entry) -> bool:
        """A dry run reads patch files again, and they may have been edited since the run."""
        if finding["about"] != PatchFinding.about:
            return True
        digest = finding["digest"]
        pictures = (self.folder.path / "patches").matching(rf".*-{digest[:8]}\b.*")
        return bool(pictures) or self._store.has("pixels", digest)


def start_of(row: EpisodeRow) -> Start:
    """Returns how a stored episode began."""
    init_state = None if row["init_state"] == FRESH_LAYOUT else int(row["init_state"])
    return Start(Task(row["suite"], int(row["task"])), int(row["layout_seed"]), init_state)

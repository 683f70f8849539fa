"""The object that `unpatch.load_run` returns."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from unpatch.errors import UnpatchError
from unpatch.flows.contents import Entry, RunContents
from unpatch.notebook.activations import Activations, read_activations
from unpatch.notebook.episodes import read_episodes
from unpatch.notebook.frames import frames_of
from unpatch.notebook.models import Probe, SparseAutoencoder
from unpatch.notebook.names import Named, by_name, listed, unknown
from unpatch.report.tables import make_report
from unpatch.store.folder import RunFolder, Where
from unpatch.store.schema import EPISODES

type Arrays = Mapping[str, np.ndarray]


class Run:
    """A run folder, opened for reading. Each use reads what the folder holds at that moment.

    Tables, episodes and findings cover all that is chosen. Patches, artefacts and activations
    belong to one policy, suite and seed, so a run with several needs the choice to be made.

    Args:
        folder: The run folder, on a disk or in S3.
        policy: The label of the policy to keep to.
        suite: The suite to keep to.
        seed: The seed to keep to.
    """

    def __init__(
        self,
        folder: Where,
        policy: str | None = None,
        suite: str | None = None,
        seed: int | None = None,
    ) -> None:
        self._folder = RunFolder.existing(folder)
        self._last_read = RunContents(self._folder)
        if "config" not in self._last_read.record:
            raise UnpatchError(f"{self._folder.path} has no results yet: its run has not begun.")
        given = {"policy": policy, "suite": suite, "seed": seed}
        self._chosen = {name: value for name, value in given.items() if value is not None}
        choices, cells = self._setups, self._last_read.record.get("cells", ())
        # An experiment may evaluate on seeds that nothing was fitted with.
        choices["seed"] = sorted({*choices["seed"], *(cell["seed"] for cell in cells)})
        for name, value in self._chosen.items():
            if value not in choices[name]:
                raise unknown(name, value, choices[name])

    @property
    def config(self) -> dict[str, Any]:
        """The config that was run, with its defaults."""
        return copy.deepcopy(self._contents().record["config"])

    @property
    def summary(self) -> pd.DataFrame:
        """The success in each cell, as in `summary.csv`."""
        return self._table("summary")

    @property
    def comparisons(self) -> pd.DataFrame:
        """The paired tests, as in `comparisons.csv`."""
        return self._table("comparisons")

    @property
    def detection(self) -> pd.DataFrame:
        """How well each defense noticed the patch, as in `detection.csv`."""
        return self._table("detection")

    @property
    def tasks(self) -> pd.DataFrame:
        """The success in each cell and task, as in `tasks.csv`."""
        return self._table("tasks")

    @property
    def findings(self) -> list[dict[str, Any]]:
        """What the stages found out. Each finding's `about` says what kind it is."""
        return copy.deepcopy(self._among_chosen(self._contents().findings))

    @property
    def patches(self) -> Named[str, np.ndarray]:
        """Each attack's patch by its name, as uint8 ([camera,] height, width, 3 or 4)."""
        contents = self._contents_of_one_setup()

        def read(patch: Entry) -> np.ndarray:
            return contents.pixels(patch).copy()  # editing it must not change later frames

        patches = self._among_chosen(contents.patches)
        return Named("patch", {p["attack"]: partial(read, p) for p in patches}, contents.obstacle)

    @property
    def artefacts(self) -> Named[str, Named[str, Arrays]]:
        """The arrays that stages stored, by kind and then by name, as in `["fit"]["MyDefense"]`."""
        contents = self._contents_of_one_setup()

        def read(entry: Entry) -> Arrays:
            return contents.read(entry).arrays

        def of_kind(kind: str) -> Named[str, Arrays]:
            readers = {name: partial(read, e) for name, e in self._stored(contents, kind).items()}
            return Named(kind, readers, contents.obstacle)

        kinds = sorted({entry["kind"] for entry in self._among_chosen(contents.artefacts)})
        return Named("kind of artefact", {k: partial(of_kind, k) for k in kinds}, contents.obstacle)

    @property
    def saes(self) -> Named[int, SparseAutoencoder]:
        """The sparse autoencoders, by layer."""
        contents = self._contents_of_one_setup()

        def read(layer: int, entry: Entry) -> SparseAutoencoder:
            found = self._findings_on(contents, "feature", layer)
            chosen = {f["attack"]: f["index"] for f in found if not f.get("random_for")}
            arrays = contents.read(entry).arrays
            explained = float(arrays["explained_variance"])
            return SparseAutoencoder(layer, int(arrays["k"]), explained, chosen, arrays)

        stored = self._stored(contents, "sae")
        by_layer = {int(name.removeprefix("layer ")): entry for name, entry in stored.items()}
        readers = {layer: partial(read, layer, by_layer[layer]) for layer in sorted(by_layer)}
        return Named("SAE", readers, contents.obstacle)

    @property
    def probes(self) -> Named[str, Probe]:
        """The probes, by the name of the attack that each was trained to detect."""
        contents = self._contents_of_one_setup()

        def read(name: str, entry: Entry) -> Probe:
            arrays = contents.read(entry).arrays
            found = self._findings_on(contents, "probe", layer := int(arrays["layer"]))
            threshold = {f["attack"]: f["threshold"] for f in found}.get(name)
            return Probe(layer, threshold, float(arrays["bias"]), arrays["weight"])

        stored = self._stored(contents, "probe")
        readers = {name: partial(read, name, entry) for name, entry in stored.items()}
        return Named("probe", readers, contents.obstacle)

    def episodes(
        self,
        split: str | Sequence[str] | None = "eval",
        *,
        columns: Sequence[str] = tuple(EPISODES.names),
        **filters: Any,
    ) -> pd.DataFrame:
        """Returns one row for each cell and start.

        Args:
            split: The purpose of the episodes. With None, all splits are given.
            columns: The columns to read besides the labels and `key`. All are read by default.
            filters: A value or a list of values for a label such as `attack`, `defense` or
                `task`, or for `success`, `reason` or `key`.
        """
        columns = [*([columns] if isinstance(columns, str) else columns), "key"]
        return read_episodes(self._contents(), self._filters(self._chosen, split, filters), columns)

    def activations(
        self, layer: int, split: str | Sequence[str] | None = None, **filters: Any
    ) -> Activations:
        """Returns a layer's activations at each policy call of the episodes that recorded them.

        Args:
            layer: The layer's number, from 0.
            split: The purpose of the episodes, such as "probe". With None, all splits are given.
            filters: These choose episodes, as they do in `episodes`.
        """
        contents = self._contents_of_one_setup()
        filters = self._filters(self._chosen_setup, split, filters)
        return Activations(layer, *read_activations(contents, layer, filters), self.frames)

    def frames(self, rows: pd.DataFrame | pd.Series) -> np.ndarray:
        """Draws what the policy saw, patch included, as uint8 (call, camera, size, size, 3).

        Args:
            rows: One or more rows of `episodes()`, for all of their calls, or rows of the `calls`
                of `activations()`.
        """
        rows = pd.DataFrame([rows]) if isinstance(rows, pd.Series) else rows
        return frames_of(self._contents(), rows)

    def __repr__(self) -> str:
        """Uses only the record and the rows' labels, so that it never waits for a checkpoint."""
        contents, setups = self._contents(), self._setups
        counts = self.episodes(None, columns=())["split"].value_counts().sort_index()
        lines = {
            name: listed([self._chosen[name]] if name in self._chosen else values)
            for name, values in setups.items()
        }
        lines["episodes"] = ", ".join(f"{count} {split}" for split, count in counts.items())
        if contents.is_listed:
            patches = self._among_chosen(contents.patches)
            lines["patches"] = listed(dict.fromkeys(patch["attack"] for patch in patches))
            artefacts = self._among_chosen(contents.artefacts)
            for kind in sorted({entry["kind"] for entry in artefacts}):
                names = dict.fromkeys(e["name"] for e in artefacts if e["kind"] == kind)
                lines[f"artefacts[{kind!r}]"] = listed(names)
        lines["tables"] = "summary, comparisons, detection, tasks"
        lines["also"] = "patches, saes, probes, artefacts, findings, config"
        lines["methods"] = "episodes(), activations(layer), frames(rows)"
        body = "".join(f"\n  {name}: {text or 'none'}" for name, text in lines.items())
        return f"<Run {self._folder.path}{body}>"

    def _contents(self) -> RunContents:
        """Reads the record again, since a run may be going on."""
        now = RunContents(self._folder)
        if now.record.get("experiment") != self._last_read.record["experiment"]:
            raise UnpatchError(
                f"{self._folder.path} has been run with another config since it was loaded. "
                "Call `unpatch.load_run` again."
            )
        if "cells" not in now.record or now.record != self._last_read.record:
            self._last_read = now
        return self._last_read

    def _contents_of_one_setup(self) -> RunContents:
        for name, values in self._setups.items():
            if len(values) > 1 and name not in self._chosen:
                raise UnpatchError(
                    f"The run has more than one {name}, and each has results of its own: "
                    f"{listed(values)}. Choose one, as in `load_run(DIR, {name}={values[0]!r})`."
                )
        return self._contents()

    @property
    def _setups(self) -> dict[str, list[Any]]:
        """The policies, suites and seeds that patches and defenses were fitted for."""
        contents = self._last_read
        config = contents.record["config"]
        return {"policy": [*contents.policies], "suite": config["suite"], "seed": config["seed"]}

    @property
    def _chosen_setup(self) -> dict[str, Any]:
        """The choice without a seed that only evaluation used. The config then has just one."""
        return {name: value for name, value in self._chosen.items() if value in self._setups[name]}

    def _among_chosen(self, entries: list[Entry]) -> list[Entry]:
        return [entry for entry in entries if self._chosen_setup.items() <= entry.items()]

    def _stored(self, contents: RunContents, kind: str) -> dict[str, Entry]:
        return by_name(e for e in self._among_chosen(contents.artefacts) if e["kind"] == kind)

    def _findings_on(self, contents: RunContents, about: str, layer: int) -> list[Entry]:
        findings = self._among_chosen(contents.findings)
        return [f for f in findings if f["about"] == about and f["layer"] == layer]

    def _filters(self, chosen: Entry, split: Any, filters: dict[str, Any]) -> dict[str, Any]:
        if repeated := sorted(filters.keys() & self._chosen.keys()):
            raise UnpatchError(f"`load_run` has chosen the {repeated[0]}, so it is not a filter.")
        return chosen | filters | ({} if split is None else {"split": split})

    def _table(self, name: str) -> pd.DataFrame:
        self._contents()  # refuses a folder that now holds another config
        table = getattr(make_report(self._folder), name)
        for label, value in self._chosen.items():
            table = table[table[label] == value]
        return table.reset_index(drop=True)

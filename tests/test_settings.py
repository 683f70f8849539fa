"""Which λ and τ a cell gets. Outcomes follow a rule here, so that the right choice is known."""

from types import SimpleNamespace

import pytest
from generated_configs import Generator

from unpatch.artefact import make_artefact
from unpatch.config import load_config
from unpatch.findings import TuningFinding
from unpatch.flows.attack import opponent_of
from unpatch.flows.cells import evaluation_cells
from unpatch.flows.context import RunContext
from unpatch.flows.planner import Planner
from unpatch.flows.setup import resolve
from unpatch.store.folder import RunFolder

GRID = {"method": "grid", "grid": [0.5, 1, 2], "episodes_per_task": 1}
CONFIG = {"tasks": 0, "attacks": "white", "defenses": "gated", "threshold": 0.5, "tuning": GRID}


class Scripted(Planner):
    """An episode succeeds if `rule(exposure, λ)` says so. Only those asked for have an outcome."""

    def __init__(self, config, folder, rule):
        super().__init__(load_config(config), RunFolder(folder))
        self.rule, self.outcomes = rule, {}
        self.cache = SimpleNamespace(succeeded=lambda episode: self.outcomes[episode.key])
        (self.setup,) = resolve(self.config)
        self.cells = evaluation_cells(self, self.setup)

    def rollouts(self, stage, setup, rows):
        for row in rows if stage == "tune" else ():
            self.outcomes[row.episode.key] = self.rule(row.cell.exposure, row.cell.strength)
        return True

    def artefact(self, job, make):
        return make_artefact(make()) if job.kind == "round" else super().artefact(job, make)

    @property
    def strengths(self):
        return {cell.facts["exposure"]: cell.facts["strength"] for cell in self.cells}

    @property
    def conclusions(self):
        return [finding.text for finding in self.findings if isinstance(finding, TuningFinding)]


def only_its_own_strength_helps(exposure, strength):
    return exposure == "benign" or strength == {"3": 0.5, "10": 1, "20": 2}.get(exposure)


@pytest.mark.parametrize(
    "listed",
    [
        {"exposures": ["benign", 3, 20]},
        {
            "exposures": 3,
            "experiments": {"a": {"exposures": ["benign", 3]}, "b": {"exposures": 20}},
        },
        {"exposures": ["benign", 3, 20], "tuning": GRID | {"exposures": 3}},
    ],
)
def test_tune_each_gives_every_exposure_its_own_strength(tmp_path, listed):
    config = CONFIG | {"strength": "tune_each"} | listed
    run = Scripted(config, tmp_path, only_its_own_strength_helps)
    assert run.strengths == {"benign": 0.5, "3": 0.5, "20": 2}


def test_tune_gives_all_exposures_one_strength(tmp_path):
    config = CONFIG | {"exposures": 10, "experiments": {"a": {}, "b": {"exposures": 20}}}
    run = Scripted(config, tmp_path, only_its_own_strength_helps)
    assert run.strengths == {"10": 1, "20": 1}
    assert run.conclusions == [
        "Tuned for white: λ = 1, τ = 0.5. "
        "On development layouts, attacked success 100% against 0% undefended."
    ]


def test_an_experiment_that_is_added_leaves_the_other_strengths_as_they_were(tmp_path):
    def strengths(**more):
        config = CONFIG | {"strength": "tune_each", "exposures": 3, "tuning": {"trials": 8}}
        config["experiments"] = {"a": {}} | more
        rule = {"benign": lambda _: True, "3": lambda s: 0.1 < s < 1, "20": lambda s: s > 1}
        return Scripted(config, tmp_path, lambda name, s: rule[name](s)).strengths

    before, after = strengths(), strengths(b={"exposures": 20})
    assert after["3"] == before["3"] < 1 < after["20"]


@pytest.mark.parametrize("succeeds", [lambda _: False, lambda _: True, lambda s: s == 0])
def test_trials_that_do_not_beat_no_defense_are_not_called_tuned(tmp_path, succeeds):
    config = CONFIG | {"exposures": 3}
    run = Scripted(config, tmp_path, lambda name, s: name == "benign" or succeeds(s))
    (text,) = run.conclusions
    assert "no setting helped" in text and "Tuned" not in text
    assert run.strengths == {"3": 0.5}


def test_the_defense_is_off_if_every_trial_costs_benign_success(tmp_path):
    run = Scripted(CONFIG | {"exposures": 3}, tmp_path, lambda name, s: (name == "3") == (s > 0))
    assert "the defense is off" in run.conclusions[0]
    assert [row.episode.defense for row in run.cells[0].rows] == [None] * 50


def planned(config, folder):
    planner = Planner(load_config(config), RunFolder(folder))
    setup = resolve(planner.config)[0]
    return planner, setup, evaluation_cells(planner, setup)


def test_a_defense_may_have_a_strength_for_each_exposure(tmp_path):
    defense = {"kind": "gated", "strength": {"benign": 0.25, 10: 0.2}}
    config = {"tasks": 0, "exposures": ["benign", 10], "defenses": [defense]}
    planner, _, cells = planned(config, tmp_path)
    defenses = [planner.defenses[cell.rows[0].episode.defense.text] for cell in cells]
    assert [defense.setting[0] for defense in defenses] == [0.25, 0.2]


def test_an_adaptive_patch_is_made_for_its_experiments_strength(tmp_path):
    def patch(**keys):
        attacks = ["white", {"name": "adaptive", "against": "always"}]
        config = {"tasks": 0, "attacks": attacks, "defenses": "always", "exposures": 3}
        *_, cells = planned(config | keys, tmp_path)
        return cells[-1].rows[0].episode.exposure.patch

    experiments = {"a": {"attacks": "white"}, "b": {"attacks": "adaptive", "strength": 2}}
    assert patch(strength=1, experiments=experiments) == patch(strength=2) != patch(strength=1)


def test_an_adaptive_patch_meets_the_defense_that_it_was_made_against(tmp_path):
    met = 0
    for seed in range(150):
        config = Generator(seed).config()
        if not (against := config["attacks"][-1].get("against")):
            continue
        planner, setup, cells = planned(config, tmp_path)
        made_for = opponent_of(RunContext(planner, setup), setup.attacks["adaptive"])
        for row in (cell.rows[0] for cell in cells):
            if row.episode.exposure and (row.cell.attack, row.cell.defense) == (
                "adaptive",
                against,
            ):
                assert row.episode.defense == made_for, config
                met += 1
    assert met > 30


def test_each_cell_records_the_share_of_the_image_that_its_patch_covers(tmp_path):
    attacks = ["uada", {"kind": "white", "size": 64}]
    config = {"tasks": 0, "attacks": attacks, "exposures": ["benign", 3], "defenses": "none"}
    *_, cells = planned(config, tmp_path)
    shares = [cell.facts["patch_share"] for cell in cells]
    assert shares == [None, pytest.approx(0.05, abs=0.002), None, 0.25]

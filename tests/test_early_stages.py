"""What `attack`, `collect` and `fit` ask for."""

import pytest
from generated_configs import Generator

from unpatch.config import load_config
from unpatch.flows.cells import evaluation_cells
from unpatch.flows.early_stages import prepare
from unpatch.flows.planner import Planner
from unpatch.flows.setup import resolve
from unpatch.store.folder import RunFolder

PATCH = {"collect frames", "optimise uada"}
FOR_FEATURE = {"collect for SAEs", "collect for feature"}
FEATURE = FOR_FEATURE | {"choose feature", *(f"train SAE {layer}" for layer in range(4))}
PROBE = {"collect for probe", "fit probe"}


def asked(config, folder, until=None):
    """How much of each stage, or without `until` how much the cells need."""
    planner = Planner(load_config(config), RunFolder(folder))
    for setup in resolve(planner.config):
        prepare(planner, setup, until) if until else evaluation_cells(planner, setup)
    return {(stage.name, stage.unit): stage.to_do for stage in planner.stages}


@pytest.mark.parametrize(
    ("config", "until", "stages"),
    [
        ({}, "attack", PATCH),
        ({}, "collect", PATCH | FOR_FEATURE | {"collect for probe"}),
        ({}, "fit", PATCH | FEATURE | PROBE),
        ({"defenses": ["none", "repair"]}, "fit", {"collect frames", "learn scenes"}),
        ({"defenses": "finetune"}, "fit", {"collect frames", "fine-tune finetune"}),
        ({"defenses": "always", "strength": 1}, "fit", PATCH | FEATURE),
        ({"defenses": ["none", "jpeg"]}, "fit", set()),
        ({"attacks": ["uada", "upa"], "experiments": {"a": {"attacks": "uada"}}}, "attack", PATCH),
    ],
)
def test_a_command_makes_what_the_config_needs_and_nothing_else(tmp_path, config, until, stages):
    assert {name for name, _ in asked(config | {"tasks": 0}, tmp_path, until)} == stages


def test_after_attack_and_fit_only_tuning_is_left_before_evaluation(tmp_path):
    for seed in range(30):
        config = Generator(seed).config()
        needed = asked(config, tmp_path)
        attack, fit = (asked(config, tmp_path, until) for until in ("attack", "fit"))
        assert {name for name, _ in needed.keys() - attack.keys() - fit.keys()} <= {"tune"}, config
        assert all(count <= needed[stage] for stage, count in (attack | fit).items()), config

"""Properties of seeded configs. Set UNPATCH_TEST_CONFIGS to try more of them."""

import contextlib
import functools
import json
import operator
import os

from generated_configs import STAGE_KEYS, Generator

import unpatch
from unpatch.config.effect import idle_keys
from unpatch.config.loading import load_config, load_saved_config
from unpatch.flows.cells import evaluation_cells, rows_in
from unpatch.flows.planner import Planner
from unpatch.flows.setup import resolve
from unpatch.store.folder import RunFolder

SEEDS = range(int(os.environ.get("UNPATCH_TEST_CONFIGS", 60)))


@contextlib.contextmanager
def shown(config):
    try:
        yield
    except BaseException as error:
        error.add_note(f"The config: {config}")
        raise


def test_a_valid_config_plans():
    for seed in SEEDS:
        with shown(config := Generator(seed).config()):
            assert unpatch.plan(config).set_index("name").loc["evaluate", "to_do"] > 0


def test_any_other_plans_or_is_refused_in_words():
    refused = 0
    for seed in SEEDS:
        with shown(config := Generator(seed, careless=True).config()):
            try:
                unpatch.plan(config)
            except unpatch.UnpatchError:
                refused += 1
    assert 0 < refused < len(SEEDS)


def test_a_saved_config_loads_back_the_same():
    for seed in SEEDS:
        with shown(values := Generator(seed).config()):
            config = load_config(values)
            given = json.dumps(config.model_dump(mode="json", exclude_unset=True, by_alias=True))
            assert load_saved_config(json.loads(given)) == load_config(json.loads(given)) == config


def take_out(generator, node, path=""):
    """Moves some of a config's keys, at any depth, into overrides."""
    for key, value in list(node.items() if isinstance(node, dict) else enumerate(node)):
        if isinstance(node, dict) and generator.random() < 0.3:
            yield f"{path}{key}={json.dumps(node.pop(key))}"
        elif isinstance(value, dict | list):
            yield from take_out(generator, value, f"{path}{key}.")


def test_overrides_mean_what_the_same_keys_mean_in_a_file():
    for seed in SEEDS:
        generator = Generator(seed)
        config = load_config(values := generator.config())
        overrides = list(take_out(generator, values))
        with shown((values, overrides)):
            assert load_config(values, overrides) == config


class Asked(Planner):
    """Keeps the key of everything that a run would make."""

    def __init__(self, config, folder):
        super().__init__(config, RunFolder(folder))
        self.keys = set()
        for setup in resolve(config):
            self.rollouts("evaluate", setup, rows_in(evaluation_cells(self, setup)))

    def rollouts(self, stage, setup, rows):
        self.keys.update(row.episode.key for row in rows)
        return super().rollouts(stage, setup, rows)

    def artefact(self, job, make):
        self.keys.add(job.key)
        return super().artefact(job, make)


def test_keys_that_are_refused_as_idle_would_have_changed_nothing(tmp_path):
    for seed in SEEDS[::3]:
        values = {"strength": 3, "threshold": 0.7} | Generator(seed).config()
        values |= {stage: keys | values.get(stage, {}) for stage, keys in STAGE_KEYS.items()}
        with shown(values):
            idle = idle_keys(config := load_saved_config(values))
            assert idle  # the grid's keys or Optuna's, at the least
            for *way, name in idle:
                del functools.reduce(operator.getitem, way, values)[name]
            assert Asked(load_config(values), tmp_path).keys == Asked(config, tmp_path).keys

"""Trains one layer's SAE, on all its activations at once or, if they are many, block by block."""

import math
from typing import Any

import numpy as np

from unpatch.flows.collect import sae_rollouts
from unpatch.flows.runner import Runner
from unpatch.flows.session import Job, Session, episodes_of, keys_of, once, recipe_key
from unpatch.flows.setup import Setup
from unpatch.kernels.seeds import derive_seed
from unpatch.store.artefacts import Artefact

BYTES_PER_BLOCK = 2**28
ROUNDS = 4  # visits to each block
ROUGH_SECONDS_PER_SAMPLE = 5e-6


@once
def trained_sae(session: Session, setup: Setup, layer: int) -> Artefact:
    rows, config = sae_rollouts(session, setup), session.config.sae
    seed = derive_seed("sae", setup.seed, layer)
    settings = (setup.sae_k, config.steps, config.batch, config.learning_rate, seed)
    key = recipe_key(keys_of(rows), layer, settings)

    def make(runner: Runner) -> dict[str, Any]:
        # Rows run through the tasks in turn, so each block has them all.
        most_calls = math.ceil(setup.loop.step_limit / setup.loop.replan_every)
        count = math.ceil(len(rows) * most_calls * setup.policy.width * 4 / BYTES_PER_BLOCK)
        blocks = np.array_split(np.arange(len(rows)), min(count, len(rows)))
        visits = 1 if count == 1 else ROUNDS * len(blocks)
        saved = runner.store.get("sae-progress", key)
        state = dict(saved.arrays) if saved else {}
        for visit in range(visits):
            until = config.steps * (visit + 1) // visits
            if until > state.get("update", 0):
                episodes = episodes_of([rows[at] for at in blocks[visit % len(blocks)]])
                data = np.concatenate([x for x, _ in runner.cache.activations(episodes, layer)])
                state = runner.pool.compute(setup.policy, _visit, data, settings, state, until)
                if until < config.steps:
                    runner.store.put("sae-progress", key, state)
                    runner.reached(until)
        return state

    seconds = config.steps * (0.001 + config.batch * ROUGH_SECONDS_PER_SAMPLE)
    job = Job(f"train SAE {layer}", "sae", key, config.steps, "steps", seconds)
    return session.artefact(job, make)


def _visit(
    policy: Any, device: str, data: np.ndarray, settings: tuple, state: dict, until: int
) -> dict[str, Any]:
    """The state for the next visit or, after the last, the SAE."""
    import torch

    from unpatch.kernels.sae_training import WEIGHTS, Recipe, Training

    recipe = Recipe(*settings)
    training = Training(torch.tensor(data, device=device), recipe, state)
    training.advance(until)
    if until < recipe.steps:
        return training.state()
    weights = {name: getattr(training.best, name).numpy(force=True) for name in WEIGHTS}
    return weights | {"k": recipe.k, "explained_variance": training.explained_variance()}

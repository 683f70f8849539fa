"""Trains one layer's SAE, on all its activations at once or, if they are many, block by block."""

import math
from typing import Any

import numpy as np

from unpatch.artefact import Artefact
from unpatch.defenses.context import Context, Job, job_key, keys_of, stage
from unpatch.defenses.suppress.collect import sae_rollouts
from unpatch.defenses.suppress.settings import Sites
from unpatch.kernels.seeds import derive_seed

BYTES_PER_BLOCK = 2**28
ROUNDS = 4  # how often each block is visited
ROUGH_SECONDS_PER_SAMPLE = 5e-6


@stage()
def trained_sae(context: Context, layer: int) -> Artefact:
    rollouts, config = sae_rollouts(context), context.config.sae
    k, seed = Sites.of(context.config, context.policy).k, derive_seed("sae", context.seed, layer)
    settings = (k, config.steps, config.batch, config.learning_rate, seed)
    key = job_key(keys_of(rollouts), layer, settings)
    seconds = config.steps * (0.001 + config.batch * ROUGH_SECONDS_PER_SAMPLE)
    job = Job(f"train SAE {layer}", "sae", key, config.steps, "steps", seconds, f"layer {layer}")

    # Rollouts run through the tasks in turn, so each block has them all.
    most_calls = math.ceil(context.loop.step_limit / context.loop.replan_every)
    count = math.ceil(len(rollouts) * most_calls * context.policy.width * 4 / BYTES_PER_BLOCK)
    blocks = np.array_split(np.arange(len(rollouts)), min(count, len(rollouts)))
    visits = 1 if count == 1 else ROUNDS * len(blocks)

    def next_visit(done: int) -> tuple[int, tuple[np.ndarray]]:
        ends = (config.steps * (visit + 1) // visits for visit in range(visits))
        visit, until = next((visit, end) for visit, end in enumerate(ends) if end > done)
        block = [rollouts[at] for at in blocks[visit % len(blocks)]]
        return until, (np.concatenate([x for x, _ in context.activations(block, layer)]),)

    def make() -> dict[str, Any]:
        return context.train(job, _visit, settings, batch=config.batch, parts=next_visit)

    return context.artefact(job, make)


def _visit(
    policy: Any, device: str, settings: tuple, data: np.ndarray, state: dict, until: int
) -> dict[str, Any]:
    """Trains on one block. Returns the state for the next visit or, after the last, the SAE."""
    import torch

    from unpatch.kernels.sae_training import WEIGHTS, SaeSettings, Training

    sae = SaeSettings(*settings)
    training = Training(torch.tensor(data, device=device), sae, state)
    training.advance(until)
    if until < sae.steps:
        return training.state()
    weights = {name: getattr(training.best, name).numpy(force=True) for name in WEIGHTS}
    return weights | {"k": sae.k, "explained_variance": training.explained_variance()}

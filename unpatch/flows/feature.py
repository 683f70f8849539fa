"""Trains an SAE for each candidate layer, and chooses what to suppress."""

from functools import partial
from typing import Any

import numpy as np

from unpatch.config.defense import DefenseConfig
from unpatch.errors import UnpatchError
from unpatch.flows.collect import feature_rollouts
from unpatch.flows.patches import Attack
from unpatch.flows.runner import Runner
from unpatch.flows.sae import trained_sae
from unpatch.flows.session import Job, Session, episodes_of, keys_of, once, recipe_key
from unpatch.flows.setup import Setup
from unpatch.kernels.features import STRONG_CORRELATION, best_feature, correlations
from unpatch.kernels.seeds import derive_seed
from unpatch.store.artefacts import Artefact, make_artefact
from unpatch.store.view import Row

FEATURES_TRACED = 3
_SAE_ARRAYS = ("b_pre", "W_enc", "W_dec", "k")


@once
def feature(session: Session, setup: Setup, attack: Attack, defense: DefenseConfig) -> Artefact:
    """An SAE, its `layer` and a feature's `index`: the paper's choice, or one of its rivals."""
    if defense.feature == "mean_difference":
        return _mean_difference(session, setup, attack)
    ranking = _ranking(session, setup, attack)
    random_for = defense.name if defense.feature == "random" else None
    saes = [trained_sae(session, setup, layer) for layer in setup.sae_layers]
    if not ranking.arrays:
        return Artefact(f"{ranking.digest} {defense.name}", {})
    r = ranking["r"]
    at, index = best_feature(r)
    sae = {array: saes[at][array] for array in _SAE_ARRAYS}
    if defense.features > 1:
        indices = _by_merit(r[at], index)[: defense.features]
        return session.hold(make_artefact(sae | {"layer": setup.sae_layers[at], "index": indices}))
    if random_for:
        others = [pair for pair in np.argwhere(ranking["alive"]).tolist() if pair != [at, index]]
        if not others:
            raise UnpatchError(f"{random_for}: no feature but the best one is ever active.")
        at, index = others[derive_seed("feature", setup.seed, random_for) % len(others)]

    layer, own = setup.sae_layers[at], r[at, :, index]
    strong, name = int((own > STRONG_CORRELATION).sum()), attack.config.label
    title = f"Random feature ({random_for})" if random_for else "Feature"
    text = (
        f"{title} for {name}: layer {layer}, number {index}; "
        f"mean r = {own.mean():.2f}, r>{STRONG_CORRELATION} in {strong} of {len(own)} rollouts."
    )
    if not random_for and r.mean(1).max() <= STRONG_CORRELATION:
        text += (
            f" No feature reaches r>{STRONG_CORRELATION} on average, so suppressing this one "
            "is unlikely to undo the patch."
        )
    traces = sorted(ranking.arrays.keys() - {"r", "alive"})
    session.found(
        setup,
        text,
        about="feature",
        attack=name,
        random_for=random_for,
        layer=layer,
        index=index,
        correlations=own.tolist(),
        explained_variance=float(saes[at]["explained_variance"]),
        **{name: ranking[name].tolist() for name in traces if not random_for},
    )
    sae = {array: saes[at][array] for array in _SAE_ARRAYS}
    return session.hold(make_artefact(sae | {"layer": layer, "index": index}))


def _by_merit(r: np.ndarray, best: int) -> list[int]:
    """A layer's features: the chosen one, and then by their mean correlation."""
    order = np.argsort(-np.mean(r, axis=0), kind="stable")
    return [best, *order[order != best]]


def _mean_difference(session: Session, setup: Setup, attack: Attack) -> Artefact:
    """Patched less clean, at the probe's layer: the earliest that the gate can edit."""
    rows, layer = feature_rollouts(session, setup, attack), setup.probe_layer

    def make(runner: Runner) -> dict[str, Any]:
        pooled, patched = map(np.concatenate, _recorded(runner, rows, layer))
        return {"layer": layer, "shift": pooled[patched].mean(0) - pooled[~patched].mean(0)}

    return session.artefact(Job("choose feature", "shift", recipe_key(keys_of(rows), layer)), make)


def _recorded(runner: Runner, rows: list[Row], layer: int) -> tuple[tuple, tuple]:
    pooled, patched = zip(*runner.cache.activations(episodes_of(rows), layer), strict=True)
    if not any(0 < seen.sum() < len(seen) for seen in patched):
        raise UnpatchError(
            "No rollout for choosing the feature saw frames both with and without the "
            "patch. Change feature.intervals, or raise feature.rollouts_per_task."
        )
    return pooled, patched


@once
def _ranking(session: Session, setup: Setup, attack: Attack) -> Artefact:
    """`r` (layer, rollout, feature), and which features were `alive` in these rollouts."""
    stages: list[Any] = [partial(trained_sae, session, setup, layer) for layer in setup.sae_layers]
    results: list[Any] = session.together(
        *stages, partial(feature_rollouts, session, setup, attack)
    )
    *saes, rows = results

    def make(runner: Runner) -> dict[str, Any]:
        r, alive, encoded = [], [], []
        for layer, sae in zip(setup.sae_layers, saes, strict=True):
            pooled, patched = _recorded(runner, rows, layer)
            features = runner.pool.compute(setup.policy, _encode, dict(sae.arrays), pooled)
            r.append([correlations(*rollout) for rollout in zip(features, patched, strict=True)])
            alive.append(np.concatenate(features).any(0))
            encoded.append(features)
        at, best = best_feature(np.array(r))
        # The rollout of middling correlation, so that the figure does not flatter.
        rollout = np.argsort([own[best] for own in r[at]])[len(rows) // 2]
        traced = _by_merit(np.array(r[at]), best)[:FEATURES_TRACED]
        trace = {"traced": traced, "trace": encoded[at][rollout][:, traced].T}
        return {"r": r, "alive": alive, "trace_patched": patched[rollout]} | trace

    key = recipe_key(keys_of(rows), setup.sae_layers, [sae.digest for sae in saes])
    return session.artefact(Job("choose feature", "correlations", key), make)


def _encode(
    policy: Any, device: str, arrays: dict[str, np.ndarray], rollouts: list[np.ndarray]
) -> list[np.ndarray]:
    import torch

    from unpatch.kernels.sae import SAE, encode

    sae = SAE.of({name: torch.tensor(array, device=device) for name, array in arrays.items()})
    return [encode(sae, torch.tensor(pooled, device=device)).z.cpu().numpy() for pooled in rollouts]

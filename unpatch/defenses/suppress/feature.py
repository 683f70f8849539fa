"""Chooses what to suppress: the SAE feature that follows the patch best, or one of its rivals."""

from functools import partial
from typing import Any

import numpy as np

from unpatch.artefact import Artefact
from unpatch.attacks.placement import PlacedAttack
from unpatch.defenses.context import Context, Job, Rollout, job_key, keys_of, stage
from unpatch.defenses.suppress.collect import feature_rollouts
from unpatch.defenses.suppress.findings import FeatureFinding
from unpatch.defenses.suppress.ranking import STRONG_CORRELATION, best_feature, correlations
from unpatch.defenses.suppress.sae import trained_sae
from unpatch.defenses.suppress.settings import FeatureChoice, Sites
from unpatch.errors import UnpatchError
from unpatch.kernels.seeds import derive_seed

FEATURES_TRACED = 3
_SAE_ARRAYS = ("b_pre", "W_enc", "W_dec", "k")


@stage("fit")
def feature(context: Context, attack: PlacedAttack, choice: FeatureChoice) -> Artefact:
    """An SAE with its `layer` and the feature's `index`, or a `layer` and a fixed `shift`."""
    if choice.feature == "mean_difference":
        return _mean_difference(context, attack)
    layers, ranking = Sites.of(context.config, context.policy).sae_layers, _ranking(context, attack)
    r = ranking["r"]
    at, index = best_feature(r)
    if random_for := choice.name if choice.feature == "random" else None:
        others = [pair for pair in np.argwhere(ranking["alive"]).tolist() if pair != [at, index]]
        if not others:
            raise UnpatchError(f"{random_for}: no feature but the best one is ever active.")
        at, index = others[derive_seed("feature", context.seed, random_for) % len(others)]
    sae = trained_sae(context, layers[at])
    arrays = {name: sae[name] for name in _SAE_ARRAYS} | {"layer": layers[at]}
    if choice.features > 1:
        return context.keep(arrays | {"index": _by_merit(r[at], index)[: choice.features]})

    by_rollout = r[at, :, index]
    title = f"Random feature ({random_for})" if random_for else "Feature"
    text = (
        f"{title} for {attack.label}: layer {layers[at]}, number {index}; "
        f"mean r = {by_rollout.mean():.2f}, r>{STRONG_CORRELATION} in "
        f"{(by_rollout > STRONG_CORRELATION).sum()} of {len(by_rollout)} rollouts."
    )
    if not random_for and r.mean(1).max() <= STRONG_CORRELATION:
        text += (
            f" No feature reaches r>{STRONG_CORRELATION} on average, so suppressing this one "
            "is unlikely to undo the patch."
        )
    traces = set() if random_for else ranking.arrays.keys() - {"r", "alive"}
    finding = FeatureFinding(
        text=text,
        attack=attack.label,
        random_for=random_for,
        layer=layers[at],
        index=index,
        correlations=by_rollout.tolist(),
        explained_variance=float(sae["explained_variance"]),
        **{name: ranking[name].tolist() for name in traces},
    )
    context.note(finding)
    return context.keep(arrays | {"index": index})


def _by_merit(r: np.ndarray, best: int) -> list[int]:
    """A layer's features in order: the chosen one, and then by their mean correlation."""
    order = np.argsort(-np.mean(r, axis=0), kind="stable")
    return [best, *order[order != best]]


def _mean_difference(context: Context, attack: PlacedAttack) -> Artefact:
    """The mean patched activation less the mean clean one.

    It is taken at the probe's layer, which is the earliest that the gate can edit.
    """
    rollouts = feature_rollouts(context, attack)
    layer = Sites.of(context.config, context.policy).probe_layer

    def make() -> dict[str, Any]:
        pooled, patched = map(np.concatenate, _recorded(context, rollouts, layer))
        return {"layer": layer, "shift": pooled[patched].mean(0) - pooled[~patched].mean(0)}

    key = job_key(keys_of(rollouts), layer)
    return context.artefact(Job("choose feature", "shift", key, name=attack.label), make)


def _recorded(context: Context, rollouts: list[Rollout], layer: int) -> tuple[tuple, tuple]:
    pooled, patched = zip(*context.activations(rollouts, layer), strict=True)
    if not any(0 < seen.sum() < len(seen) for seen in patched):
        raise UnpatchError(
            "No rollout for choosing the feature saw frames both with and without the "
            "patch. Change feature.intervals, or raise feature.rollouts_per_task."
        )
    return pooled, patched


@stage()
def _ranking(context: Context, attack: PlacedAttack) -> Artefact:
    """The correlations `r` (layer, rollout, feature), and which features were ever `alive`."""
    layers = Sites.of(context.config, context.policy).sae_layers
    stages: list[Any] = [partial(trained_sae, context, layer) for layer in layers]
    results: list[Any] = context.together(*stages, partial(feature_rollouts, context, attack))
    *saes, rollouts = results

    def make() -> dict[str, Any]:
        r, alive, encoded = [], [], []
        for layer, sae in zip(layers, saes, strict=True):
            pooled, patched = _recorded(context, rollouts, layer)
            features = context.compute(_encode, dict(sae.arrays), pooled)
            r.append([correlations(*rollout) for rollout in zip(features, patched, strict=True)])
            alive.append(np.concatenate(features).any(0))
            encoded.append(features)
        at, best = best_feature(np.array(r))
        # The figure shows the rollout of median correlation, so that it does not flatter.
        rollout = np.argsort([by_feature[best] for by_feature in r[at]])[len(rollouts) // 2]
        traced = _by_merit(np.array(r[at]), best)[:FEATURES_TRACED]
        trace = {"traced": traced, "trace": encoded[at][rollout][:, traced].T}
        return {"r": r, "alive": alive, "trace_patched": patched[rollout]} | trace

    key = job_key(keys_of(rollouts), layers, [sae.digest for sae in saes])
    return context.artefact(Job("choose feature", "correlations", key, name=attack.label), make)


def _encode(
    policy: Any, device: str, arrays: dict[str, np.ndarray], rollouts: list[np.ndarray]
) -> list[np.ndarray]:
    import torch

    from unpatch.kernels.sae import SAE, encode

    sae = SAE.of({name: torch.tensor(array, device=device) for name, array in arrays.items()})
    return [encode(sae, torch.tensor(pooled, device=device)).z.cpu().numpy() for pooled in rollouts]

"""Fits the probe that detects the patch, and sets its threshold τ."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from unpatch.artefact import Artefact
from unpatch.attacks.placement import PlacedAttack
from unpatch.defenses.context import Context, Job, Rollout, job_key, keys_of, stage, unknown_number
from unpatch.defenses.suppress.collect import probe_rollouts, probe_test_rollouts
from unpatch.defenses.suppress.findings import ProbeFinding, ProbeLayerFinding, ProbePatchFinding
from unpatch.defenses.suppress.logistic import Labelled, fit_probe, split_pairs, threshold_between
from unpatch.defenses.suppress.settings import FalsePositiveRate, Sites
from unpatch.errors import UnpatchError
from unpatch.kernels.statistics import detection_rates
from unpatch.wording import number

PAPER_FPR = FalsePositiveRate().fpr  # C is chosen at this rate, whatever τ is later set to
LOOSEST_TUNED_FPR = 0.1


@stage("fit")
def probe(context: Context, attack: PlacedAttack) -> Artefact:
    layer = Sites.of(context.config, context.policy).probe_layer
    fitted = _fitted(context, attack, layer)
    threshold, rates, c = threshold_for(fitted, PAPER_FPR), _test_rates(fitted), float(fitted["c"])
    text = (
        f"Probe for {attack.label}: layer {layer}, C = {c:g}. On its test split, "
        f"at τ = {number(threshold)}: recall {rates['recall']:.1%}, "
        f"FPR {rates['fpr']:.1%}, precision {rates['precision']:.1%}."
    )
    facts: dict[str, Any] = {"layer": layer, "c": c, "threshold": threshold}
    context.note(ProbeFinding(text=text, attack=attack.label, test=_storable(rates), **facts))
    return fitted


@stage(stand_in=unknown_number)
def threshold_by_rate(context: Context, attack: PlacedAttack, fpr: float) -> float:
    return threshold_for(probe(context, attack), fpr)


def study_probe(context: Context, attack: PlacedAttack) -> None:
    """Tests what the config asks to know of a probe: other layers, and other patches."""
    config = context.config
    for layer in range(context.policy.editable_layers if config.probe.by_layer else 0):
        _test_layer(context, attack, layer)
    for name in config.probe.test_on or ():
        for other in config.attacks_named(name, "probe.test_on"):
            _test_patch(context, attack, context.attacks[other.label])


def threshold_for(probe: Artefact, fpr: float) -> float:
    """A τ at which at most `fpr` of the clean development calls fire."""
    return threshold_between(probe["clean_logits"], probe["patched_logits"], fpr)


def logits_worth_trying(probe: Artefact) -> tuple[float, float]:
    """Thresholds from one that fires too freely to one that misses half of the patched calls."""
    ends = (
        np.quantile(probe["clean_logits"], 1 - LOOSEST_TUNED_FPR),
        np.median(probe["patched_logits"]),
    )
    return float(min(ends)), float(max(ends))


@stage("fit")
def _test_layer(context: Context, attack: PlacedAttack, layer: int) -> None:
    rates = _storable(_test_rates(_fitted(context, attack, layer)))
    context.note(ProbeLayerFinding(attack=attack.label, layer=layer, test=rates))


@stage("fit")
def _test_patch(context: Context, attack: PlacedAttack, other: PlacedAttack) -> None:
    fitted, rollouts = probe(context, attack), probe_test_rollouts(context, other)
    pooled, patched = _calls(context, rollouts, int(fitted["layer"]))
    fires = _fires(fitted, pooled @ fitted["weight"] + fitted["bias"])
    rates = _storable(detection_rates(fires, patched))
    context.note(ProbePatchFinding(attack=attack.label, patch=other.label, test=rates))


@stage()
def _fitted(context: Context, attack: PlacedAttack, layer: int) -> Artefact:
    rollouts, config = probe_rollouts(context, attack), context.config.probe

    def make() -> dict[str, Any]:
        parts = [
            [rollout for rollout in rollouts if rollout.number in part]
            for part in split_pairs(config.pairs_per_task)
        ]
        training, development, test = (_calls(context, part, layer) for part in parts)
        if not (training.patched.any() and development.patched.any()):
            raise UnpatchError(
                "The probe's rollouts ended before the patch showed. "
                "Raise probe.intervals or probe.pairs_per_task."
            )
        clean = _calls(context, [r for r in parts[1] if not r.episode.exposure], layer).pooled
        patched = development.pooled[development.patched]
        fitted = fit_probe(training, clean, patched, config.c, PAPER_FPR)
        return fitted._asdict() | {
            "layer": layer,
            "clean_logits": fitted.logits(clean),
            "patched_logits": fitted.logits(patched),
            "test_logits": fitted.logits(test.pooled),
            "test_patched": test.patched,
        }

    key = job_key(keys_of(rollouts), layer, sorted(config.c))
    is_main = layer == Sites.of(context.config, context.policy).probe_layer
    name = attack.label if is_main else f"{attack.label}, layer {layer}"
    return context.artefact(Job("fit probe", "probe", key, name=name), make)


def _calls(context: Context, rollouts: Sequence[Rollout], layer: int) -> Labelled:
    return Labelled(*map(np.concatenate, zip(*context.activations(rollouts, layer), strict=True)))


def _fires(fitted: Artefact, logits: np.ndarray) -> np.ndarray:
    return expit(logits) > threshold_for(fitted, PAPER_FPR)


def _test_rates(fitted: Artefact) -> dict[str, float]:
    return detection_rates(_fires(fitted, fitted["test_logits"]), fitted["test_patched"])


def _storable(rates: dict[str, float]) -> dict[str, float | None]:
    return {key: None if math.isnan(rate) else rate for key, rate in rates.items()}

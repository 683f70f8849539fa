"""Fits the probe, and sets its threshold."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from unpatch.config.defense import FalsePositiveRate
from unpatch.errors import UnpatchError
from unpatch.fields import BENIGN
from unpatch.flows.collect import probe_rollouts, probe_test_rollouts
from unpatch.flows.patches import Attack
from unpatch.flows.runner import Runner
from unpatch.flows.session import Job, Session, episodes_of, keys_of, once, recipe_key, unknown
from unpatch.flows.setup import Setup
from unpatch.kernels.probe import Labelled, fit_probe, split_pairs, threshold_between
from unpatch.kernels.statistics import detection_rates
from unpatch.report.words import number
from unpatch.store.artefacts import Artefact
from unpatch.store.view import Row

PAPER_FPR = FalsePositiveRate().fpr  # C is chosen at this rate, whatever τ is later set to
LOOSEST_TUNED_FPR = 0.1


@once
def probe(session: Session, setup: Setup, attack: Attack) -> Artefact:
    result, name = _fitted(session, setup, attack, setup.probe_layer), attack.config.label
    if result.arrays:
        threshold, rates = threshold_for(result, PAPER_FPR), _test_rates(result)
        text = (
            f"Probe for {name}: layer {setup.probe_layer}, C = {result['c']:g}. On its test split, "
            f"at τ = {number(threshold)}: recall {rates['recall']:.1%}, "
            f"FPR {rates['fpr']:.1%}, precision {rates['precision']:.1%}."
        )
        facts = {"layer": setup.probe_layer, "c": float(result["c"]), "threshold": threshold}
        session.found(setup, text, about="probe", attack=name, **facts, test=_storable(rates))
    return result


@once
def study_probe(session: Session, setup: Setup, attack: Attack) -> None:
    """What the config asks to know of a probe: other layers, and other patches."""
    config, name = session.config, attack.config.label
    for layer in range(setup.policy.editable_layers if config.probe.by_layer else 0):
        if (fitted := _fitted(session, setup, attack, layer)).arrays:
            rates = _storable(_test_rates(fitted))
            session.found(setup, "", about="probe layer", attack=name, layer=layer, test=rates)
    others = (config.attack_named(other).label for other in config.probe.test_on or ())
    for other in dict.fromkeys(others):
        fitted = probe(session, setup, attack)
        rows = probe_test_rollouts(session, setup, setup.attacks[other])
        if isinstance(session, Runner):
            pooled, patched = _calls(session, rows, setup.probe_layer)
            logits = pooled @ fitted["weight"] + fitted["bias"]
            rates = _storable(detection_rates(_fires(fitted, logits), patched))
            session.found(setup, "", about="probe patch", attack=name, patch=other, test=rates)


def _calls(runner: Runner, rows: Sequence[Row], layer: int) -> Labelled:
    recorded = runner.cache.activations(episodes_of(rows), layer)
    return Labelled(*map(np.concatenate, zip(*recorded, strict=True)))


def _fires(fitted: Artefact, logits: np.ndarray) -> np.ndarray:
    return expit(logits) > threshold_for(fitted, PAPER_FPR)


def _test_rates(fitted: Artefact) -> dict[str, float]:
    return detection_rates(_fires(fitted, fitted["test_logits"]), fitted["test_patched"])


def _storable(rates: dict[str, float]) -> dict[str, float | None]:
    return {key: None if math.isnan(rate) else rate for key, rate in rates.items()}


@once
def _fitted(session: Session, setup: Setup, attack: Attack, layer: int) -> Artefact:
    rows, config = probe_rollouts(session, setup, attack), session.config.probe

    def make(runner: Runner) -> dict[str, Any]:
        parts = [
            [row for row in rows if row.number in part]
            for part in split_pairs(config.pairs_per_task)
        ]
        training, development, test = (_calls(runner, part, layer) for part in parts)
        if not (training.patched.any() and development.patched.any()):
            raise UnpatchError(
                "The probe's rollouts ended before the patch showed. "
                "Raise probe.intervals or probe.pairs_per_task."
            )
        clean = _calls(runner, [r for r in parts[1] if r.cell.exposure == BENIGN], layer).pooled
        patched = development.pooled[development.patched]
        fitted = fit_probe(training, clean, patched, config.c, PAPER_FPR)
        return fitted._asdict() | {
            "layer": layer,
            "clean_logits": fitted.logits(clean),
            "patched_logits": fitted.logits(patched),
            "test_logits": fitted.logits(test.pooled),
            "test_patched": test.patched,
        }

    key = recipe_key(keys_of(rows), layer, sorted(config.c))
    return session.artefact(Job("fit probe", "probe", key), make)


def threshold_for(probe: Artefact, fpr: float) -> float:
    """A τ at which at most `fpr` of the clean development calls fire."""
    if not probe.arrays:
        return unknown(probe.digest, fpr)
    return threshold_between(probe["clean_logits"], probe["patched_logits"], fpr)


def logits_worth_trying(probe: Artefact) -> tuple[float, float]:
    """Thresholds from one that fires too freely to one that misses half of the patched calls."""
    ends = (
        np.quantile(probe["clean_logits"], 1 - LOOSEST_TUNED_FPR),
        np.median(probe["patched_logits"]),
    )
    return float(min(ends)), float(max(ends))

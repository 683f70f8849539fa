"""Fits the probe, and sets its threshold."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from unpatch.config.schema import BENIGN, FalsePositiveRate
from unpatch.errors import UnpatchError
from unpatch.flows.bench import Attack, Bench
from unpatch.flows.collect import probe_rollouts
from unpatch.flows.runner import Runner
from unpatch.flows.session import Job, Session, episodes_of, keys_of, once, recipe_key, unknown
from unpatch.kernels.probe import Labelled, fit_probe, split_pairs, threshold_at
from unpatch.kernels.statistics import detection_rates
from unpatch.store.artefacts import Artefact
from unpatch.store.view import Row

PAPER_FPR = FalsePositiveRate().fpr  # C is chosen at this rate, whatever τ is later set to
LOOSEST_TUNED_FPR = 0.1


@once
def probe(session: Session, bench: Bench, attack: Attack) -> Artefact:
    rows, config = probe_rollouts(session, bench, attack), session.config.probe

    def make(runner: Runner) -> dict[str, Any]:
        def calls(chosen: Sequence[Row]) -> Labelled:
            recorded = runner.cache.activations(episodes_of(chosen), bench.probe_layer)
            return Labelled(*map(np.concatenate, zip(*recorded, strict=True)))

        parts = [
            [row for row in rows if row.number in part]
            for part in split_pairs(config.pairs_per_task)
        ]
        training, development, test = map(calls, parts)
        if not (training.patched.any() and development.patched.any()):
            raise UnpatchError(
                "The probe's rollouts ended before the patch showed. "
                "Raise probe.intervals or probe.pairs_per_task."
            )
        clean = calls([row for row in parts[1] if row.cell.exposure == BENIGN]).pooled
        patched = development.pooled[development.patched]
        fitted = fit_probe(training, clean, patched, config.c, PAPER_FPR)
        return fitted._asdict() | {
            "layer": bench.probe_layer,
            "clean_logits": fitted.logits(clean),
            "patched_logits": fitted.logits(patched),
            "test_logits": fitted.logits(test.pooled),
            "test_patched": test.patched,
        }

    key = recipe_key(keys_of(rows), bench.probe_layer, sorted(config.c))
    result = session.artefact(Job("fit probe", "probe", key), make)
    if result.arrays:
        threshold, name = threshold_for(result, PAPER_FPR), attack.config.label
        rates = detection_rates(expit(result["test_logits"]) > threshold, result["test_patched"])
        text = (
            f"Probe for {name}: layer {bench.probe_layer}, C = {result['c']:g}. On its test split, "
            f"at τ = {threshold:.3g}: recall {rates['recall']:.1%}, FPR {rates['fpr']:.1%}, "
            f"precision {rates['precision']:.1%}."
        )
        test = {key: None if math.isnan(rate) else rate for key, rate in rates.items()}
        facts = {"layer": bench.probe_layer, "c": float(result["c"]), "threshold": threshold}
        session.found(bench, text, about="probe", attack=name, **facts, test=test)
    return result


def threshold_for(probe: Artefact, fpr: float) -> float:
    """The paper's rule, on clean development rollouts."""
    return threshold_at(probe["clean_logits"], fpr) if probe.arrays else unknown(probe.digest, fpr)


def logits_worth_trying(probe: Artefact) -> tuple[float, float]:
    """Thresholds from one that fires too freely to one that misses half of the patched calls."""
    ends = (
        np.quantile(probe["clean_logits"], 1 - LOOSEST_TUNED_FPR),
        np.median(probe["patched_logits"]),
    )
    return float(min(ends)), float(max(ends))

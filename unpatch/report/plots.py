"""Each function draws one panel of a figure."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from unpatch.report.words import CONDITION, labels, varying
from unpatch.wording import numbers

GREY = "0.45"


def success(axes: Axes, rows: pd.DataFrame) -> None:
    keys = varying(rows, CONDITION) or ["exposure"]
    conditions = list(dict.fromkeys(labels(row, keys) for _, row in rows.iterrows()))
    defenses = rows.groupby(_arms(rows, keys), sort=False)
    for number, (defense, own) in enumerate(defenses):
        places = np.array([conditions.index(labels(row, keys)) for _, row in own.iterrows()])
        places = places + 0.7 * ((number + 0.5) / len(defenses) - 0.5)
        rate = 100 * own["success_rate"]
        errors = (rate - 100 * own["ci_low"], 100 * own["ci_high"] - rate)
        axes.errorbar(rate, places, xerr=errors, fmt="o", markersize=4, label=_shown(defense))
    axes.set_yticks(range(len(conditions)), conditions)
    axes.set(xlim=(-2, 102), ylim=(len(conditions) - 0.5, -0.5), xlabel="success, % (95% interval)")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def strengths(axes: Axes, rows: pd.DataFrame) -> None:
    """`amount` is λ as a number. The band runs from the lowest seed's rate to the highest's."""
    rows = rows.assign(rate=100 * rows["success_rate"], arm=_arms(rows, ["seed", "strength"]))
    first_seed = rows["same_as_seed"].fillna(rows["seed"])
    rows = rows[~rows.assign(seed=first_seed).duplicated(["seed", "arm", "strength"])]
    defended = rows[rows["amount"] > 0]
    for arm, own in defended.groupby("arm", sort=False):
        rates = own.groupby("amount")["rate"]
        axes.plot(rates.mean(), "o-", markersize=4, label=_shown(arm))
        axes.fill_between(rates.mean().index, rates.min(), rates.max(), alpha=0.15)
    # Filters and repair have no λ either, but they are not "no defense".
    plain = (rows["kind"] == "none") | (
        rows["defense"].isin(defended["defense"]) & (rows["amount"] == 0)
    )
    if plain.any():
        axes.axhline(rows["rate"][plain].mean(), color=GREY, linestyle="--", label="no defense")
    _strength_axis(axes, sorted(set(defended["amount"])))
    axes.set(ylim=(-2, 102), ylabel="success, %")
    axes.legend()


def controls(axes: Axes, rows: pd.DataFrame) -> None:
    """`rows` has each feature's mean correlation, which is NaN for no defense."""
    for name, marker, size in (("random", "o", 5), ("best", "*", 12)):
        own = rows[(rows["feature"] == name) & rows["r"].notna()]
        rate = 100 * own["success_rate"]
        errors = (rate - 100 * own["ci_low"], 100 * own["ci_high"] - rate)
        axes.errorbar(own["r"], rate, errors, fmt=marker, markersize=size, label=f"{name} feature")
    for rate in rows[rows["kind"] == "none"]["success_rate"][:1]:
        axes.axhline(100 * rate, color=GREY, linestyle="--", label="no defense")
    axes.set(xlabel="mean correlation with the patch", ylabel="success, %", ylim=(-2, 102))
    axes.legend()


def trace(axes: Axes, finding: dict[str, Any]) -> None:
    calls, patched = np.arange(len(finding["trace_patched"])), finding["trace_patched"]
    shading: Any = {"step": "mid", "color": "0.87", "linewidth": 0, "label": "patch shown"}
    axes.fill_between(calls, 0, patched, transform=axes.get_xaxis_transform(), **shading)
    for index, values in zip(finding["traced"], finding["trace"], strict=True):
        chosen = index == finding["index"]
        name = f"feature {index}" + " (chosen)" * chosen
        axes.plot(values, linewidth=1.6 if chosen else 0.8, label=name)
    axes.set(xlabel="policy call", ylabel=f"activation at layer {finding['layer']}")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)


def patch(axes: Axes, pixels: np.ndarray) -> None:
    axes.imshow(np.hstack(list(pixels)) if pixels.ndim == 4 else pixels, interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(True)


def losses(axes: Axes, finding: dict[str, Any]) -> None:
    values = finding["losses"]
    updates = np.linspace(0, finding["updates"], len(values) + 1)[1:]
    axes.plot(updates, values, "o-", markersize=3)
    axes.set(xlabel="update", ylabel="held-out loss" if finding["about"] == "patch" else "loss")


def layers(axes: Axes, findings: list[dict[str, Any]]) -> None:
    for name, shown in (("recall", "recall"), ("fpr", "false positive rate")):
        rates = pd.Series({f["layer"]: f["test"][name] for f in findings}, dtype=float).sort_index()
        axes.plot(100 * rates, "o-", markersize=4, label=shown)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="layer", ylabel="% of calls on the test split", ylim=(-2, 102))
    axes.legend()


def trials(axes: Axes, finding: dict[str, Any]) -> None:
    tried = pd.DataFrame(finding["trials"])
    key = "strength" if tried["strength"].notna().all() else "threshold"
    axes.plot(tried[key], 100 * tried["attacked_success"], "o", label="attacked success")
    axes.plot(tried[key], 100 * tried["benign_loss"], "x", label="benign success lost")
    axes.axhline(
        100 * finding["undefended_success"], color=GREY, linestyle="--", label="no defense"
    )
    if finding[key]:
        chosen = tried["attacked_success"][tried[key] == finding[key]]
        name = "chosen" if chosen.max() > finding["undefended_success"] else "no setting helped"
        axes.axvline(finding[key], color=GREY, linestyle=":", label=name)
    axes.set(xlabel="τ", ylabel="% on development layouts")
    if key == "strength":
        _strength_axis(axes, [tried[key].min(), tried[key].median(), tried[key].max()])
    axes.legend(loc="center", frameon=True)


def _arms(rows: pd.DataFrame, keys: list[str]) -> pd.Series:
    """Each row's defense, with its τ if that defense has several where `keys` are the same."""
    several = rows.groupby(["defense", *keys])["threshold"].transform("nunique") > 1
    swept = rows["defense"].isin(rows["defense"][several])
    return rows["defense"].mask(swept, rows["defense"] + ", τ=" + rows["threshold"])


def _strength_axis(axes: Axes, ticks: list[float]) -> None:
    axes.set(xscale="log" if min(ticks) > 0 else "linear", xlabel="λ")
    texts = numbers(ticks)
    axes.set_xticks(ticks, [texts[tick] for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def _shown(name: object) -> str:
    """A legend drops a name that begins with an underscore."""
    return f"\u200b{name}"

"""Says what a reader must know before they quote a run's figures."""

from collections.abc import Iterator

import pandas as pd

from unpatch.report.results import LABELS


def caveats(summary: pd.DataFrame, profiles: list[str]) -> Iterator[str]:
    cells = summary.sort_values("episodes", ascending=False, kind="stable").drop_duplicates(LABELS)
    for defense, group in cells[cells["unjudged"] > 0].groupby("defense", sort=False):
        worst = group.loc[group["unjudged"].idxmax()]
        yield (
            f"In {len(group)} of the cells called {defense}, the defense could not judge some "
            "policy calls, and so could not protect them. The largest share is "
            f"{worst['unjudged']:.1%} ({worst['unjudged_calls']:.0f} calls)."
        )
    repeats = cells[cells["same_as_seed"].notna()]
    for _, group in repeats.groupby(["policy", "suite", "same_as_seed"], sort=False):
        first, seeds = group.iloc[0], ", ".join(map(str, sorted(set(group["seed"]))))
        yield (
            f"{first['policy']}, {first['suite']}: the seed made no difference to {len(group)} of "
            f"the cells, which repeat the episodes of seed {first['same_as_seed']} bit for bit "
            f"(seed {seeds}). They are no further evidence, and count once."
        )
    if len(profiles) > 1:
        yield (
            "Episodes ran under different numeric profiles, so some may not repeat exactly: "
            + " | ".join(profiles)
        )

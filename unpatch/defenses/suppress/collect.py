"""The rollouts whose activations the stages learn from. Each purpose has layouts of its own."""

from unpatch.attacks.placement import PlacedAttack
from unpatch.defenses.context import Context, Rollout, stage
from unpatch.defenses.suppress.logistic import split_pairs


@stage("collect")
def sae_rollouts(context: Context) -> list[Rollout]:
    rollouts = context.rollouts("sae", context.config.sae.rollouts_per_task)
    context.collect("collect for SAEs", rollouts)
    return rollouts


@stage("collect")
def feature_rollouts(context: Context, attack: PlacedAttack) -> list[Rollout]:
    config = context.config.feature
    rollouts = context.rollouts("feature", config.rollouts_per_task, attack, config.intervals)
    context.collect("collect for feature", rollouts)
    return rollouts


@stage("collect")
def probe_rollouts(context: Context, attack: PlacedAttack) -> list[Rollout]:
    rollouts = _pairs(context, attack)
    context.collect("collect for probe", rollouts)
    return rollouts


@stage("collect")
def probe_test_rollouts(context: Context, attack: PlacedAttack) -> list[Rollout]:
    """The rollouts of the probe's test split, under a patch that it may never have seen."""
    *_, test = split_pairs(context.config.probe.pairs_per_task)
    rollouts = [rollout for rollout in _pairs(context, attack) if rollout.number in test]
    context.collect("test probe", rollouts)
    return rollouts


def _pairs(context: Context, attack: PlacedAttack) -> list[Rollout]:
    """A clean and an attacked rollout from each start."""
    config = context.config.probe
    clean = context.rollouts("probe", config.pairs_per_task)
    return clean + context.rollouts("probe", config.pairs_per_task, attack, config.intervals)

"""The search for a defense's settings: what to try next, and which trial wins."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

CAP_SLACK = 1e-9  # 1/50 lost must meet a cap of 0.02, however it rounds


class Range(NamedTuple):
    low: float
    high: float
    log: bool = False


class Trial(NamedTuple):
    parameters: dict[str, float]
    attacked_success: float
    benign_loss: float


def ask(
    space: Mapping[str, Range], trials: Sequence[Trial], cap: float, count: int, seed: int
) -> list[dict[str, float]]:
    """Optuna's next round. The study is rebuilt from `trials`, so only the arguments matter."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions: dict[str, optuna.distributions.BaseDistribution] = {
        name: optuna.distributions.FloatDistribution(low, high, log=log)
        for name, (low, high, log) in space.items()
    }
    # The first round is random; later ones learn from it.
    sampler = optuna.samplers.TPESampler(n_startup_trials=1, seed=seed % 2**32, constant_liar=True)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in trials:
        study.add_trial(
            optuna.trial.create_trial(
                params=trial.parameters,
                distributions=distributions,
                value=trial.attacked_success,
                constraints={"benign loss": trial.benign_loss - cap - CAP_SLACK},
            )
        )
    return [study.ask(distributions).params for _ in range(count)]


def winner(
    trials: Sequence[Trial], cap: float, cost: Callable[[Mapping[str, float]], float]
) -> Trial | None:
    """The trial with most attacked success among those whose benign loss is within the cap.

    Ties go to the least benign loss, and then to the least `cost` of the settings.
    """
    return min(
        (trial for trial in trials if trial.benign_loss <= cap + CAP_SLACK),
        key=lambda t: (-t.attacked_success, t.benign_loss, cost(t.parameters)),
        default=None,
    )

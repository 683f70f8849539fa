"""What `unpatch attack`, `collect` and `fit` do: the early stages that a config's cells need."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from unpatch.flows.attack import patch
from unpatch.flows.cells import evaluation_cells
from unpatch.flows.collect import (
    feature_rollouts,
    probe_rollouts,
    probe_test_rollouts,
    sae_rollouts,
)
from unpatch.flows.feature import feature
from unpatch.flows.finetune import finetuned
from unpatch.flows.frames import frames_from
from unpatch.flows.planner import Planner
from unpatch.flows.probe import probe, study_probe
from unpatch.flows.repair import scenery
from unpatch.flows.session import Session
from unpatch.flows.setup import Setup

# Each is marked `once`, which is how a plan remembers having asked for it.
_STAGES: dict[str, tuple[Callable[..., Any], ...]] = {
    "attack": (patch,),
    "collect": (frames_from, sae_rollouts, feature_rollouts, probe_rollouts, probe_test_rollouts),
    "fit": (feature, probe, study_probe, scenery, finetuned),
}


def prepare(session: Session, setup: Setup, until: str) -> None:
    """Plans the cells, and does those of the stages that the plan asked for.

    Each draws in what it needs and no more: a probe has its patch optimised, but repair does not.
    """
    planner = Planner(session.config, session.folder)
    evaluation_cells(planner, setup)
    wanted = {inspect.unwrap(stage): stage for stage in _STAGES[until]}
    needed = [
        partial(wanted[stage], session, *arguments, **dict(named))
        for stage, arguments, named in planner.stage_results
        if stage in wanted
    ]
    if not needed:
        session.found(setup, f"No cell needs anything that `{until}` makes.", about="policy")
    session.together(*needed)

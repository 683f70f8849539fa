"""What `unpatch attack`, `collect` and `fit` do: the early stages that a config's cells need."""

from functools import partial

from unpatch.defenses.context import Asked
from unpatch.findings import Note
from unpatch.flows.cells import evaluation_cells
from unpatch.flows.context import RunContext
from unpatch.flows.planner import Planner
from unpatch.flows.session import Session
from unpatch.flows.setup import Setup


def prepare(session: Session, setup: Setup, until: str) -> None:
    """Walks the cells in a dry run, and then does those of its stages that belong to `until`.

    Each draws in what it needs and no more: a probe has its patch optimised, but repair does not.
    """
    planner, context = Planner(session.config, session.folder), RunContext(session, setup)
    evaluation_cells(planner, setup)
    needed = [
        partial(asked.stage, context, *asked.arguments)
        for _, asked in planner.results
        if isinstance(asked, Asked) and asked.command == until
    ]
    if not needed:
        context.note(Note(text=f"No cell needs anything that `{until}` makes."))
    session.together(*needed)

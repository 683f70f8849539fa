"""The command-line application, and the argument types that its commands share."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter, validators

app = App(
    name="unpatch",
    help="Test robot policies against adversarial image patches in LIBERO, and defend them.",
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
)
Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]
Index = Annotated[int, Parameter(validator=validators.Number(gte=0))]
Port = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))]


def load(config: Path, overrides: tuple[str, ...]) -> Any:
    """Loads a config. The import is inside, so that `--help` starts quickly."""
    from unpatch.config import load_config

    return load_config(config, overrides)

"""Test robot policies against adversarial image patches in LIBERO, and defend them."""

import importlib
from typing import TYPE_CHECKING, Any

from unpatch.api import load_policy, load_run, plan, run
from unpatch.errors import UnpatchError

if TYPE_CHECKING:
    from unpatch.attacks.base import Attack
    from unpatch.attacks.forward import Forward
    from unpatch.defenses.base import Defense, PixelDefense
    from unpatch.defenses.fit_data import FitData
    from unpatch.defenses.guard import CallState

# These are imported when they are first used, so that `import unpatch` is instant.
_MODULE_OF = {
    "Attack": "attacks.base",
    "Forward": "attacks.forward",
    "Defense": "defenses.base",
    "PixelDefense": "defenses.base",
    "FitData": "defenses.fit_data",
    "CallState": "defenses.guard",
}
__all__ = [
    "Attack",
    "CallState",
    "Defense",
    "FitData",
    "Forward",
    "PixelDefense",
    "UnpatchError",
    "load_policy",
    "load_run",
    "plan",
    "run",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'unpatch' has no attribute '{name}'")
    return getattr(importlib.import_module(f"unpatch.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__

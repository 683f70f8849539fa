"""Test robot policies against adversarial image patches in LIBERO, and defend them."""

from unpatch.api import load_policy, plan, run
from unpatch.errors import UnpatchError

__all__ = ["UnpatchError", "load_policy", "plan", "run"]

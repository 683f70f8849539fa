"""The defense protocol and the defenses that follow it."""

import importlib


def import_findings() -> None:
    """Imports the defenses' classes of findings, so that stored ones can be read back."""
    for module in ("suppress.findings", "finetune_findings", "repair_findings"):
        importlib.import_module(f"{__name__}.{module}")

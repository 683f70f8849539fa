"""The defenses that a config can name."""

import importlib
import importlib.util

from unpatch.defenses.base import Defense
from unpatch.defenses.family import Family
from unpatch.methods.registry import Registry

DEFENSES = Registry(
    Defense,
    group="unpatch.defenses",
    built_in={
        "none": "unpatch.defenses.base:NoDefense",
        "gated": "unpatch.defenses.suppress.defense:Gated",
        "always": "unpatch.defenses.suppress.defense:Always",
        "oracle": "unpatch.defenses.suppress.defense:Oracle",
        "finetune": "unpatch.defenses.finetune.defense:Finetune",
        "repair": "unpatch.defenses.repair.defense:Repair",
        "oracle_mask": "unpatch.defenses.repair.defense:OracleMask",
        "jpeg": "unpatch.defenses.filters:Jpeg",
        "blur": "unpatch.defenses.filters:Blur",
    },
    default="gated",
)
USUAL_DEFENSES = ("none", "gated", "always", "oracle")  # of a config that lists none
FAMILIES: tuple[Family, ...] = tuple(
    dict.fromkeys(cls.family for cls in DEFENSES.built_in_classes() if cls.family)
)


def import_findings() -> None:
    """Imports each built-in folder's `findings`, so that stored ones can be read back."""
    for reference in DEFENSES.built_in.values():
        module = f"{reference.partition(':')[0].rpartition('.')[0]}.findings"
        if importlib.util.find_spec(module):
            importlib.import_module(module)

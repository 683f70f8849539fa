"""The attacks that a config can name."""

from unpatch.attacks.base import Attack
from unpatch.methods.registry import Registry

ATTACKS = Registry(
    Attack,
    group="unpatch.attacks",
    built_in={
        "uada": "unpatch.attacks.uada:Uada",
        "upa": "unpatch.attacks.upa:Upa",
        "tma": "unpatch.attacks.tma:Tma",
        "edpa": "unpatch.attacks.edpa:Edpa",
        "drift": "unpatch.attacks.drift:Drift",
        "gripper": "unpatch.attacks.plain:Gripper",
        "noise": "unpatch.attacks.plain:Noise",
        "white": "unpatch.attacks.plain:White",
        "black": "unpatch.attacks.plain:Black",
        "file": "unpatch.attacks.from_file:FromFile",
    },
    default="uada",
    implied_by=("file",),
)

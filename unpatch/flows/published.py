"""Detect and Suppress's own figures, in percent, for the cells whose setting is the paper's.

Its Table 5 is left out, since two of its rows repeat Table 1. EDPA's figures are for other models.
"""

from unpatch.fields import BENIGN, PERSISTENT
from unpatch.flows.arms import Arm
from unpatch.flows.setup import Setup

_DEFENSES = ("none", "gated", "always", "oracle")
_SUCCESS: dict[tuple[str, str, str], tuple[float, ...]] = {
    ("pi05", "uada", "3"): (46.8, 49.2, 9.4, 52.2),
    ("pi05", "uada", "10"): (26.0, 32.4, 16.2, 29.2),
    ("pi05", "uada", BENIGN): (54.4, 54.6, 35.2),
    ("pi05", "uada", PERSISTENT): (12.4, 9.0, 7.4, 7.4),
    ("pi05", "gripper", "3"): (30.4, 46.4, 0.0, 50.0),
    ("pi05", "gripper", "10"): (4.4, 33.6, 0.0, 31.8),
    ("smolvla", "uada", "3"): (18.6, 19.6, 18.4, 22.8),
    ("smolvla", "uada", "10"): (6.2, 7.6, 4.8, 7.4),
    ("smolvla", "uada", BENIGN): (41.4, 36.6, 19.0),
    ("smolvla", "uada", PERSISTENT): (1.8, 1.6, 1.6, 1.6),
}
_DETECTION = {
    ("pi05", "uada", "3"): {"recall": 81.76, "fpr": 0.39, "precision": 92.71},
    ("pi05", "uada", "10"): {"recall": 84.91, "fpr": 0.71, "precision": 96.45},
}
# A cell may have any value of these, and still be the paper's.
_FREE_KEYS = {"name", "frames", "rollouts_per_task", "strength", "threshold", "tuned_for"}
_CAMERAS = {"pi05": ("agent",), "smolvla": ("agent", "wrist")}


def figures(setup: Setup, arm: Arm) -> dict[str, float] | None:
    policy, attack, defense = setup.policy, arm.attack.entry, arm.defense
    same_setting = (
        policy.cameras == _CAMERAS.get(policy.kind)
        and (setup.suite, len(setup.tasks)) == ("libero_10", 10)
        and not setup.loop.view.draft
        and attack.model_dump(exclude_unset=True, exclude_none=True).keys() <= _FREE_KEYS
        and defense.model_dump(exclude_defaults=True).keys() <= _FREE_KEYS
    )
    setting = (policy.kind, attack.kind, arm.exposure)
    success = dict(zip(_DEFENSES, _SUCCESS.get(setting, ()), strict=False))
    if not same_setting or defense.kind not in success:
        return None
    detection = _DETECTION.get(setting, {}) if defense.kind == "gated" else {}
    return {"success": success[defense.kind]} | detection

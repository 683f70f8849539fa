"""What fitting the repair finds out."""

from unpatch.findings import Finding


class RepairFinding(Finding):
    """For each camera, the score above which a part of the image counts as a patch."""

    about = "repair"
    order = 30

    thresholds: dict[str, float]

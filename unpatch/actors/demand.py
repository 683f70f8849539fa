"""Asks a cluster's autoscaler for the cores and GPUs that a run could use."""

import time

from ray.autoscaler.sdk import request_resources

GROWTH_SECONDS = 180  # a cloud usually brings up a node within this time


class Demand:
    """Asks for at most twice what the cluster has, and for less and less while no node comes.

    Ray's autoscaler ignores a request altogether if its largest cluster could not meet it.
    """

    def __init__(self) -> None:
        self._has = self._asked = (0, 0)
        self._since = time.monotonic()

    def update(self, has: tuple[int, int], wants: tuple[int, int]) -> None:
        """Renews the request. `has` and `wants` are each a count of cores and a count of GPUs."""
        is_met = all(present >= wanted for present, wanted in zip(has, wants, strict=True))
        if has != self._has or is_met:
            self._has, self._since = has, time.monotonic()
        halvings = int((time.monotonic() - self._since) / GROWTH_SECONDS)
        cores, gpus = (
            min(wanted, present + max(1, present >> halvings))
            for present, wanted in zip(has, wants, strict=True)
        )
        self._ask((0, 0) if is_met else (cores, gpus))

    def close(self) -> None:
        """Withdraws the request, which would outlive the driver and keep idle nodes running."""
        self._ask((0, 0))

    def _ask(self, asked: tuple[int, int]) -> None:
        if asked != self._asked:
            self._asked = asked
            request_resources(asked[0], [{"GPU": 1}] * asked[1])

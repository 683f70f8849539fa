"""The episodes that one simulator is running, whether in a Ray actor or in the user's process."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from unpatch.episode import Call, Episode, Outcome, Reply
from unpatch.rollout.scenes import SceneCache

if TYPE_CHECKING:  # the driver imports this module, and its shell may not suit MuJoCo
    from unpatch.rollout.branches import Branch


class Worker:
    """Steps branches until they call the policy. Its owner takes `calls` and `finished`.

    Args:
        scenes: Where the branches' scenes are kept.
        on_error: Is given an exception and the episodes that it has ended, and returns what is to
            stand for their outcomes. Without it, the exception is raised.
    """

    def __init__(
        self,
        scenes: SceneCache,
        on_error: Callable[[Exception, Sequence[Episode]], Sequence[Any]] | None = None,
    ) -> None:
        self._scenes, self._on_error = scenes, on_error
        self.running: dict[str, Episode] = {}
        self.calls: list[tuple[Branch, Call]] = []
        self.finished: list[Any] = []
        self._waiting: deque[Branch] = deque()
        self._active = 0  # the branches whose call has not been answered

    def add(self, episodes: Sequence[Episode]) -> None:
        from unpatch.rollout.branches import trunk

        by_trunk = defaultdict(list)
        for episode in episodes:
            self.running[episode.key] = episode
            by_trunk[episode.trunk].append(episode)
        for same in by_trunk.values():
            scene = functools.partial(self._scenes.simulator, same[0], self.running.values())
            self._waiting.append(trunk(same, scene))

    def start_one(self, most_active: int) -> bool:
        """Starts a waiting branch if there is room for it, and returns whether it did."""
        if started := bool(self._waiting) and self._active < most_active:
            self._active += 1
            self.resume(self._waiting.popleft(), None)
        return started

    def resume(self, branch: Branch, reply: Reply | None) -> None:
        """Runs a branch until it next calls the policy, forks or ends."""
        try:
            self.calls.append((branch, branch.steps.send(reply) if reply else next(branch.steps)))
            return
        except StopIteration as end:
            results = [part.packed() for part in end.value if isinstance(part, Outcome)]
            # Forks go first, so that one start is finished before many are begun.
            self._waiting.extendleft(part for part in end.value if not isinstance(part, Outcome))
        except Exception as error:
            if not self._on_error:
                raise
            results = list(self._on_error(error, branch.episodes))
        self._active -= 1
        self.finished += results
        for result in results:
            del self.running[result.key]

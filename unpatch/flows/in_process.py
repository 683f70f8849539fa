"""Runs episodes and training in the calling thread, without Ray, so that a debugger works."""

import contextlib
import gc
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unpatch import machine
from unpatch.actors import gpus
from unpatch.actors.placement import Node, room_on
from unpatch.actors.schedule import SCENES_KEPT, Crash, Schedule
from unpatch.actors.training import Training, copied, in_saved_layout
from unpatch.episode import Episode, Outcome
from unpatch.errors import UnpatchError
from unpatch.flows.isolation import as_sent, imported_afresh, like_a_worker
from unpatch.policies.spec import PolicySpec
from unpatch.rollout.scenes import SceneCache
from unpatch.rollout.startup import numeric_profile, start_policy, start_renderer
from unpatch.rollout.worker import Worker
from unpatch.sim import gl

if TYPE_CHECKING:
    from unpatch.rollout.inference import Inference

WORKER = "this process"  # the only worker in the schedule


class InProcessPool:
    """Offers the methods of `actors.pool.Pool`, and gives the same results.

    Episodes advance only during `results`. An exception is never retried: it reaches the caller
    as it was raised. The process has a worker's settings until `join`.
    """

    _inference: Inference

    def __init__(self, assets: Path | None, renderer: str = "software") -> None:
        machine.require_linux()
        self._assets, self._renderer = assets, renderer
        self._schedule, self._scenes = Schedule(), SceneCache(SCENES_KEPT)
        self._spec: PolicySpec | None = None
        self._numerics = self._renderer_name = ""
        self._artefacts: set[str] = set()  # the digests that the loaded policy has been given
        self._worker = Worker(self._scenes)
        self._finished: list[Outcome | Crash] = []
        self._stopped = False
        self._until_join, self._until_unload = contextlib.ExitStack(), contextlib.ExitStack()
        self._until_join.enter_context(like_a_worker())
        if not gc.get_freeze_count():  # or thawing would undo what the caller has frozen
            gc.freeze()  # so that freeing a scene or a policy need not search all of torch
            self._until_join.callback(gc.unfreeze)
        self._until_join.callback(self._scenes.close)
        self._until_join.enter_context(self._until_unload)

    def submit(
        self, spec: PolicySpec, blocks: Sequence[Sequence[Episode]], artefacts: Mapping[str, Any]
    ) -> None:
        """Queues blocks of episodes, with the artefacts that they name by digest."""
        self._use(spec)
        self._renderer_name = self._renderer_name or self._start_renderer()
        for digest in artefacts.keys() - self._artefacts:
            with gpus.explaining_policy_memory():
                self._inference.add_artefact(digest, as_sent(artefacts[digest], share_memory=True))
            self._artefacts.add(digest)
        self._schedule.one_at_a_time = spec.one_at_a_time
        for block in blocks:
            self._schedule.add(block)

    def results(self, timeout: float) -> list[Outcome | Crash]:
        """Runs batches until an episode finishes or `timeout` seconds pass, and returns those."""
        deadline = time.monotonic() + timeout
        while self._schedule.remaining and not (self._finished or self._stopped):
            self._run_one_batch()
            if time.monotonic() >= deadline:
                break
        finished, self._finished = self._finished, []
        return finished

    def check(self) -> None:
        """Raises if the pool has been stopped."""
        if self._stopped:
            raise RuntimeError("The pool has been stopped.")

    def share(self, value: Any) -> Any:
        """Returns the value itself, since `compute` does not copy its arguments' arrays."""
        return value

    def compute(
        self, spec: PolicySpec, function: Callable[..., Any], *arguments: Any, members: int = 1
    ) -> Any:
        """Returns `function(policy, device, *arguments)`. One device does the work of all."""
        return as_sent(self._beside_policy(spec, function, *as_sent(arguments, share_memory=True)))

    def train(
        self,
        spec: PolicySpec,
        training: Training,
        function: Callable[..., Any],
        *arguments: Any,
        members: int = 1,
    ) -> Any:
        """Runs one part of a training run, and leaves the next state in `training`."""
        state, result = self._beside_policy(
            spec, function, copied(training.state), *as_sent(arguments, share_memory=True)
        )
        training.state = copied(in_saved_layout(state))
        return as_sent(result)

    def finish(self, training: Training) -> None:
        """Ends a training run. Only `training` holds its state, so there is nothing to free."""
        self.check()

    def stop(self) -> None:
        """Refuses further work. `results` still returns the episodes that have finished."""
        self._stopped = True

    def join(self) -> None:
        """Frees the policy and the scenes, and restores the process's settings."""
        self._until_join.close()

    def _use(self, spec: PolicySpec) -> None:
        """Loads a policy in place of the last one, whose episodes must all have finished."""
        self.check()
        if spec == self._spec:
            return
        import torch

        assert not self._schedule.remaining
        self._until_unload.close()
        device = gpus.device(False if spec.kind == "remote" else None)
        on_gpu = device != "cpu"
        if on_gpu:
            self._until_unload.enter_context(
                torch.random.fork_rng(range(torch.cuda.device_count()))
            )
        node = Node(WORKER, WORKER, cores=1, gpus=int(on_gpu), memory=machine.memory())
        self._scenes.capacity = 1 if self._renderer == "gpu" else room_on(node, spec, on_gpu).scenes
        self._until_unload.enter_context(imported_afresh(spec.modules))
        with gpus.explaining_policy_memory():
            self._inference, self._numerics = start_policy(spec, device)
        self._spec = spec
        self._until_unload.callback(self._unload)

    def _unload(self) -> None:
        import torch

        self._inference.forget(list(self._worker.running))
        del self._inference
        self._spec, self._artefacts, self._worker = None, set(), Worker(self._scenes)
        gc.collect()
        torch.cuda.empty_cache()

    def _start_renderer(self) -> str:
        wants_gpu = self._renderer == "gpu"
        if wants_gpu:
            gpus.renderers_that_fit(1)  # raises if the machine has no GPU
        name = start_renderer(self._renderer, 0, self._assets)
        if gl.is_software() == wants_gpu:
            raise UnpatchError(
                f"This process already renders with {name}, and cannot change to `renderer: "
                f"{self._renderer}`. Restart Python, or run without `in_process`."
            )
        return name

    def _beside_policy(
        self, spec: PolicySpec, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        self._use(spec)
        with gpus.explaining_fitting_memory():
            return function(self._inference.policy, self._inference.device, *arguments)

    def _run_one_batch(self) -> None:
        """Fills the batch with new episodes, asks the policy once, and steps each branch."""
        scenes, worker, batch_size = self._scenes, self._worker, self._inference.batch_size
        worker.add(self._schedule.take(WORKER, scenes.tasks, batch_size, scenes.capacity))
        while worker.start_one(batch_size):
            pass
        batch, worker.calls = worker.calls, []
        with gpus.explaining_policy_memory():
            replies = self._inference.answer(as_sent([call for _, call in batch]))
        for (branch, _), reply in zip(batch, as_sent(replies), strict=True):
            worker.resume(branch, reply)
        outcomes, worker.finished = worker.finished, []
        self._inference.forget([outcome.key for outcome in outcomes])
        for outcome in outcomes:
            if self._schedule.settle(WORKER, outcome):
                outcome.profile = numeric_profile(self._numerics, self._renderer_name)
                self._finished.append(outcome)

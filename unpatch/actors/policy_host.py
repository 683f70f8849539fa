"""The policy actor holds one copy of the model, and answers simulators in shared batches."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from unpatch.actors import gpus, installation
from unpatch.actors.shipping import Copies
from unpatch.actors.training import State, copied, in_saved_layout, pieces
from unpatch.episode import Call, Reply
from unpatch.errors import UnpatchError
from unpatch.policies.spec import PolicySpec
from unpatch.rollout.startup import start_policy


class PolicyHost:
    """Runs a model in one thread, for inference and for training.

    It imports torch late, since the driver imports this class and has no use for torch.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[Call, asyncio.Future[Reply]]] = deque()
        self._states: dict[str, State] = {}  # each training run's state, by its name
        self._turn = asyncio.Lock()
        self._model_thread = ThreadPoolExecutor(1)  # so that calls queue up during a forward pass
        self._model_clock = time.pthread_getcpuclockid(
            self._model_thread.submit(threading.get_ident).result()
        )

    async def lacking(self, hashes: dict[Path, str], driver_fingerprint: str) -> list[Path]:
        """Returns those of the policy's files that this node must be sent."""
        installation.check_against(driver_fingerprint)
        self._copies = await self._in_model_thread(Copies, hashes)
        return await self._in_model_thread(self._copies.lacking)

    async def receive(self, path: Path, offset: int, piece: bytes) -> None:
        """Stores a piece of one of the policy's files."""
        self._copies.write(path, offset, piece)

    async def load(self, spec: PolicySpec, has_gpu: bool) -> tuple[int, str]:
        """Loads the policy. Returns its batch size and its half of the numeric profile."""
        return await self._in_model_thread(self._load, spec, has_gpu)

    async def add_artefact(self, digest: str, artefact: Any) -> None:
        await self._in_model_thread(self._inference.add_artefact, digest, artefact)

    async def forget(self, keys: list[str]) -> None:
        await self._in_model_thread(self._inference.forget, keys)

    async def check(self) -> None:
        """Returns only if the model's thread is alive and its device still works."""
        import torch

        await self._in_model_thread(lambda: torch.ones(1, device=self._inference.device).item())

    async def cpu_time(self) -> float:
        """Returns the model thread's CPU time, which stands still while the thread is stuck."""
        return time.clock_gettime(self._model_clock)

    async def answer(self, calls: list[Call]) -> list[Reply]:
        """Answers calls, in batches that they may share with other simulators' calls."""
        replies = [asyncio.get_running_loop().create_future() for _ in calls]
        self._waiting.extend(zip(calls, replies, strict=True))
        async with self._turn:
            while not replies[-1].done():
                await self._answer_one_batch()
        return await asyncio.gather(*replies)

    async def compute(
        self,
        member: tuple[int, int, str],
        training: str | None,
        function: Callable[..., Any],
        *arguments: Any,
    ) -> Any:
        """Runs `function(policy, device, *arguments)` where the model and its GPU are.

        `member` is this actor's rank, the size of its process group, and the file in which the
        group meets. In a `training` run, the function takes the state before the arguments, and
        returns the next state with its result.
        """
        import torch

        from unpatch.kernels import distributed

        policy, device = self._inference.policy, self._inference.device

        def work() -> Any:
            with distributed.joined(*member, device), gpus.explaining_fitting_memory():
                if not training:
                    return function(policy, device, *arguments)
                state, result = function(policy, device, self._states.pop(training, {}), *arguments)
            self._states[training] = in_saved_layout(state)
            return result

        result = await self._in_model_thread(work)
        await self._in_model_thread(torch.cuda.empty_cache)  # other actors may share the GPU
        return None if member[0] else result  # every rank has the same result

    async def hold_state(self, training: str, piece: State) -> None:
        """Adds a piece to the state of a training run."""
        self._states.setdefault(training, {}).update(copied(piece))

    async def state_pieces(self, training: str) -> list[list[str]]:
        """Returns the names of a state's arrays, in groups that are small enough to send."""
        return list(pieces(self._states[training]))

    async def state(self, training: str, names: list[str]) -> State:
        return {name: self._states[training][name] for name in names}

    async def drop_state(self, training: str) -> None:
        self._states.pop(training, None)

    async def _answer_one_batch(self) -> None:
        size = min(len(self._waiting), self._inference.batch_size)
        calls, futures = zip(*(self._waiting.popleft() for _ in range(size)), strict=True)
        try:
            replies = await self._in_model_thread(self._inference.answer, calls)
        except Exception as error:  # every simulator with a row in the batch must hear of it
            for future in futures:
                future.set_exception(error)
        else:
            for future, reply in zip(futures, replies, strict=True):
                future.set_result(reply)

    def _load(self, spec: PolicySpec, has_gpu: bool) -> tuple[int, str]:
        if self._copies.lacking():
            raise UnpatchError("The policy's files have changed since the run began.")
        self._inference, numerics = start_policy(self._copies.relocated(spec), gpus.device(has_gpu))
        return self._inference.batch_size, numerics

    async def _in_model_thread[T](self, function: Callable[..., T], *arguments: Any) -> T:
        with gpus.explaining_policy_memory():
            return await asyncio.wrap_future(self._model_thread.submit(function, *arguments))

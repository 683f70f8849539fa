"""Gives stages a blocking interface to Ray."""

import asyncio
import concurrent.futures as futures
import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from unpatch.actors.backlog import Backlog
from unpatch.actors.schedule import Crash
from unpatch.actors.training import Training
from unpatch.episode import Episode, Outcome
from unpatch.policies.spec import PolicySpec


class Pool:
    """Runs episodes and training on Ray's actors.

    Any thread may call it. Ray and the dispatcher run in a thread that the pool starts.
    """

    def __init__(
        self,
        ray: contextlib.AbstractContextManager[None],
        most_simulators: int | None,
        assets: Path | None,
        hung_after: float,
        tell: Callable[[str], None],
        renderer: str = "software",
    ) -> None:
        self._backlog = Backlog()
        self._settings = (most_simulators, assets, hung_after, self._backlog, tell, renderer)
        self._started: futures.Future[Any] = futures.Future()
        self._ended: futures.Future[None] = futures.Future()  # holds the error that ended it
        self._closing: futures.Future[None] = futures.Future()
        # Ray's processes die with the thread that started them.
        self._thread = threading.Thread(target=self._run_ray, args=(ray,), daemon=True)
        self._thread.start()

    def submit(
        self,
        spec: PolicySpec,
        blocks: Sequence[Sequence[Episode]],
        artefacts: Mapping[str, Any],
    ) -> None:
        """Queues blocks of episodes, with the picklable artefacts that they name by digest."""
        self._call("submit", spec, blocks, artefacts)

    def results(self, timeout: float) -> list[Outcome | Crash]:
        """Returns all new results, after waiting up to `timeout` seconds for the first.

        A `Crash` among them is an episode that was given up.
        """
        return self._backlog.take(timeout)

    def check(self) -> None:
        """Raises the error that ended the pool, if it has ended."""
        if self._ended.done():
            self._ended.result()

    def share(self, value: Any) -> Any:
        """Returns a reference to pass in place of a large argument that is used many times."""
        return self._call("share", value)[0]

    def compute(
        self, spec: PolicySpec, function: Callable[..., Any], *arguments: Any, members: int = 1
    ) -> Any:
        """Returns `function(policy, device, *arguments)`, run on up to `members` GPUs."""
        return self._call("compute", spec, function, arguments, members, None)

    def train(
        self,
        spec: PolicySpec,
        training: Training,
        function: Callable[..., Any],
        *arguments: Any,
        members: int = 1,
    ) -> Any:
        """Runs one part of a training run, and returns its result.

        `function(policy, device, state, *arguments)` returns the next state and that result. The
        state stays with the model until `finish`, and `training` has a copy.
        """
        return self._call("compute", spec, function, arguments, members, training)

    def finish(self, training: Training) -> None:
        """Frees the state that actors hold for a training run."""
        self.check()
        training.release()

    def stop(self) -> None:
        """Makes all pending and later calls fail at once, and starts to shut Ray down."""
        with contextlib.suppress(futures.InvalidStateError):
            self._closing.set_result(None)
        self._end(futures.CancelledError())

    def join(self) -> None:
        """Waits until Ray has shut down."""
        self._thread.join()

    def _call(self, method: str, *arguments: Any) -> Any:
        loop, dispatcher = self._result(self._started)
        self.check()
        work = getattr(dispatcher, method)(*arguments)
        return self._result(asyncio.run_coroutine_threadsafe(work, loop))

    def _result(self, future: futures.Future[Any]) -> Any:
        futures.wait([future, self._ended], return_when=futures.FIRST_COMPLETED)
        self.check()
        return future.result()

    def _run_ray(self, ray: contextlib.AbstractContextManager[None]) -> None:
        try:
            with ray:
                asyncio.run(self._dispatch())
        except BaseException as error:
            self._end(error)

    def _end(self, why: BaseException) -> None:
        with contextlib.suppress(futures.InvalidStateError):
            self._ended.set_exception(why)

    async def _dispatch(self) -> None:
        # This imports Ray, which must wait until its environment variables are set.
        from unpatch.actors.dispatcher import Dispatcher, Settings

        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda *_: None)  # nobody awaits dead actors' answers
        dispatcher = Dispatcher(Settings(*self._settings))
        self._started.set_result((loop, dispatcher))
        watching = asyncio.create_task(dispatcher.watch())
        closing = asyncio.shield(asyncio.wrap_future(self._closing))
        await asyncio.wait([watching, closing], return_when=asyncio.FIRST_COMPLETED)
        if watching.done() and (error := watching.exception()):
            self._end(error)

"""Runs an episode or two in a pair of plain processes, since Ray would take longer to start.

One process holds the policy and the other the simulator, so they start side by side. The pair
handles no fault itself. At the first one it hands its unfinished episodes to Ray, which does.
"""

import contextlib
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from unpatch import machine
from unpatch.actors import installation, pair_hosts
from unpatch.actors.cluster import WORKER_ENVIRONMENT
from unpatch.actors.pool import Pool
from unpatch.actors.schedule import Crash
from unpatch.episode import Episode, Outcome
from unpatch.policies.fingerprint import file_hash
from unpatch.policies.spec import PolicySpec
from unpatch.sim.assets import find_assets

MOST_EPISODES = 2  # for more, Ray's simulators on several cores can make up for its start


def suits_a_pair(spec: PolicySpec, episodes: int, renderer: str) -> bool:
    """Whether a pair should do this work. Only `mini` is so quick that Ray's start matters."""
    return spec.kind == "mini" and renderer == "software" and episodes <= MOST_EPISODES


class Pair:
    """Offers the methods of `Pool` that run episodes, for one call of `submit` from one thread.

    Args:
        assets: The folder that the config names, if it names one.
        hung_after: How many seconds of silence count as a fault.
        on_ray: Starts the pool that takes over after a fault.
        tell: Shows a message to the user.
        meanwhile: Is called once, when both processes have started and so leave a core free.
    """

    def __init__(
        self,
        assets: Path | None,
        hung_after: float,
        on_ray: Callable[[], Pool],
        tell: Callable[[str], None],
        meanwhile: Callable[[], None],
    ) -> None:
        machine.require_linux()
        self._assets, self._hung_after = find_assets(assets), hung_after
        self._on_ray, self._tell = on_ray, tell
        self._meanwhile: Callable[[], None] | None = meanwhile
        self._processes: list[subprocess.Popen[bytes]] = []
        self._news: queue.SimpleQueue[list[Outcome] | None] = queue.SimpleQueue()
        self._unfinished: dict[str, Episode] = {}
        self._fault, self._is_under_way = "", False
        self._successor: Pool | None = None

    def submit(
        self, spec: PolicySpec, blocks: Sequence[Sequence[Episode]], artefacts: Mapping[str, Any]
    ) -> None:
        """Starts both processes on blocks of episodes, with the artefacts that those name."""
        self._spec, self._artefacts, self._heard = spec, artefacts, time.monotonic()
        self._unfinished = {episode.key: episode for block in blocks for episode in block}
        hashes = {path: file_hash(path) for path in spec.files}
        try:
            (asking, answering), (hearing, reporting) = Pipe(), Pipe(duplex=False)
            with asking, answering, reporting:
                threading.Thread(target=self._listen, args=(hearing,), daemon=True).start()
                self._start("policy", [answering], spec, hashes, artefacts)
                self._start("simulator", [asking, reporting], blocks, spec.batch_size, self._assets)
        except OSError as error:
            self._fault = f"A worker cannot start ({error})"

    def results(self, timeout: float) -> list[Outcome | Crash]:
        """Returns all new results, after waiting up to `timeout` seconds for a sign of life."""
        if self._successor:
            return self._successor.results(timeout)
        finished: list[Outcome | Crash] = []
        with contextlib.suppress(queue.Empty):
            while (outcomes := self._news.get(timeout=timeout)) is not None:
                self._heard, self._is_under_way, timeout = time.monotonic(), True, 0
                finished += outcomes
            self._fault = self._fault or "A worker failed"
        for outcome in finished:
            del self._unfinished[outcome.key]
        if time.monotonic() - self._heard > self._hung_after:
            self._fault = self._fault or f"A worker was silent for {self._hung_after:g} s"
        return finished

    def check(self) -> None:
        """Hands over to Ray if there has been a fault, and raises if Ray's pool has ended."""
        if self._successor:
            self._successor.check()
        elif self._fault and self._unfinished:
            self.stop()
            self.join()
            self._tell(f"{self._fault}. Its episodes run again, on Ray.")
            self._successor = self._on_ray()
            self._successor.submit(self._spec, [list(self._unfinished.values())], self._artefacts)
        elif self._is_under_way and self._meanwhile:
            meanwhile, self._meanwhile = self._meanwhile, None
            meanwhile()

    def stop(self) -> None:
        """Ends all work. `results` still returns the episodes that have finished."""
        for process in self._processes:
            process.kill()
        if self._successor:
            self._successor.stop()

    def join(self) -> None:
        """Waits until every process has ended."""
        for process in self._processes:
            process.wait()
        if self._successor:
            self._successor.join()

    def _start(self, role: str, connections: list[Connection], *arguments: Any) -> None:
        ends = [connection.fileno() for connection in connections]
        # A worker finds modules where the driver does, as it would on Ray.
        paths = {"PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path)}
        # The order goes in a file, since writing to a pipe would block if the worker hung.
        with tempfile.TemporaryFile() as order:
            order.write(pair_hosts.packed((installation.describe(), ends, arguments)))
            order.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", pair_hosts.__name__, role, str(os.getpid())],
                stdin=order,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | WORKER_ENVIRONMENT | paths,
                pass_fds=ends,
                process_group=0,  # so that Ctrl-C reaches only the driver, and is not a fault
            )
        self._processes.append(process)

    def _listen(self, simulator: Connection) -> None:
        """Queues the simulator's messages, and then None. A hung one may send half a message."""
        try:
            with simulator, contextlib.suppress(EOFError, OSError):
                while True:
                    self._news.put(pair_hosts.unpacked(simulator.recv_bytes()))
        finally:
            self._news.put(None)

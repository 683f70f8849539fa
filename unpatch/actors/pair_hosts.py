"""The programs of a pair's two processes. Any exception ends one, and Ray then takes over.

Each imports only what its role needs, and does so with the garbage collector off.
"""

import ctypes
import gc
import itertools
import os
import pickle
import signal
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

if TYPE_CHECKING:
    from unpatch.episode import Episode
    from unpatch.policies.spec import PolicySpec

WORKER = "the pair"  # the only worker in the schedule
PR_SET_PDEATHSIG = 1


def packed(value: Any) -> bytes:
    """Pickles a value as Ray does, so that its arrays arrive contiguous and read-only."""
    buffers: list[pickle.PickleBuffer] = []
    rest = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return pickle.dumps((rest, [bytes(buffer.raw()) for buffer in buffers]))


def unpacked(message: bytes) -> Any:
    rest, buffers = pickle.loads(message)
    return pickle.loads(rest, buffers=buffers)


def host_policy(
    simulator: Connection,
    spec: PolicySpec,
    hashes: Mapping[Path, str],
    artefacts: Mapping[str, Any],
) -> None:
    """Loads the policy, and answers the simulator until that hangs up."""
    from unpatch.actors import gpus
    from unpatch.policies.fingerprint import file_hash
    from unpatch.rollout.startup import start_policy

    if any(file_hash(path) != digest for path, digest in hashes.items()):
        raise RuntimeError("The policy's files have changed since the run began.")
    inference, numerics = start_policy(spec, gpus.device())
    for digest, artefact in artefacts.items():
        inference.add_artefact(digest, artefact)
    _collect_garbage_from_now_on()
    while True:
        calls = unpacked(simulator.recv_bytes())
        batches = itertools.batched(calls, inference.batch_size, strict=False)
        replies = [reply for batch in batches for reply in inference.answer(batch)]
        simulator.send_bytes(packed((replies, numerics)))


def host_simulator(
    policy: Connection,
    driver: Connection,
    blocks: Sequence[Sequence[Episode]],
    group: int,
    assets: Path,
) -> None:
    """Runs the episodes, and sends the driver those that have ended after each policy call."""
    from unpatch.actors.schedule import Schedule
    from unpatch.rollout.scenes import SceneCache
    from unpatch.rollout.startup import numeric_profile, start_renderer
    from unpatch.rollout.worker import Worker
    from unpatch.sim.assets import take_as_checked

    take_as_checked(assets)
    renderer = start_renderer("software", 0, assets)
    _collect_garbage_from_now_on()
    schedule, scenes = Schedule(), SceneCache(1)
    worker = Worker(scenes)
    for block in blocks:
        schedule.add(block)
    while schedule.remaining:
        worker.add(schedule.take(WORKER, scenes.tasks, group, scenes.capacity))
        while worker.start_one(group):
            pass
        asked, worker.calls = worker.calls, []
        policy.send_bytes(packed([call for _, call in asked]))
        replies, numerics = unpacked(policy.recv_bytes())
        for (branch, _), reply in zip(asked, replies, strict=True):
            worker.resume(branch, reply)
        ended, worker.finished = worker.finished, []
        final = [outcome for outcome in ended if schedule.settle(WORKER, outcome)]
        for outcome in final:
            outcome.profile = numeric_profile(numerics, renderer)
        driver.send_bytes(packed(final))


def _collect_garbage_from_now_on() -> None:
    gc.freeze()
    gc.enable()


def _main(role: str, driver: str) -> None:
    gc.disable()
    # A process that is stuck would not notice that its connections have closed.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(driver):
        return
    from unpatch.actors import installation

    driver_fingerprint, ends, arguments = unpacked(sys.stdin.buffer.read())
    installation.check_against(driver_fingerprint)
    host: Any = {"policy": host_policy, "simulator": host_simulator}[role]
    host(*map(Connection, ends), *arguments)


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    finally:
        os._exit(0)  # nothing here is worth the second that an orderly exit takes

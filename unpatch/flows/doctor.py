"""Checks what a run needs, on this machine or on every node, and fetches it for offline nodes."""

import contextlib
import time
import uuid
from collections.abc import Iterator

from unpatch import machine
from unpatch.actors.checkup import Check, checked, examine_nodes, simulator
from unpatch.actors.cluster import ray_at
from unpatch.config import Config
from unpatch.flows.setup import resolve
from unpatch.sim.assets import find_assets
from unpatch.store.files import UNFINISHED
from unpatch.store.folder import RunFolder


def doctor(address: str | None, out: str | None, renderer: str) -> Iterator[tuple[str, Check]]:
    """Yields each check with where it was made. They run in Ray's workers, as a run's work does."""
    if out:
        yield "driver", checked("storage", lambda: _storage(out))
    yield "driver", (own := checked("simulator", simulator))
    if not own.passed:  # the nodes' checks would only repeat it
        return
    with ray_at(address, machine.cores()):
        for node, check in examine_nodes(renderer):
            yield node if address else "this machine", check


def fetch(config: Config) -> Iterator[str]:
    yield f"LIBERO's assets: {find_assets(config.assets)}"
    local = tuple(policy for policy in config.policy if policy.kind != "remote")
    for setup in {
        b.label: b for b in resolve(config.model_copy(update={"policy": local}))
    }.values():
        size = sum(file.stat().st_size for file in setup.policy.files)
        yield f"{setup.label}: {len(setup.policy.files)} files, {size / 1e6:.0f} MB"


def _storage(out: str) -> str:
    folder, started = RunFolder(out), time.monotonic()
    file = folder.path / f"{UNFINISHED}{uuid.uuid4().hex}"
    with contextlib.ExitStack() as cleanup:
        file.write(b"unpatch")
        cleanup.callback(file.delete)
        file.read()
    return f"{folder.path} took a write in {time.monotonic() - started:.2f} s"

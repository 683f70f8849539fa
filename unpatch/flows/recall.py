"""Keeps in a run folder what the run learnt from files outside it, so that it stands alone."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from unpatch.flows.planner import Planner
from unpatch.flows.session import Session
from unpatch.kernels.seeds import digest


class StoredRun(Planner):
    """Walks the config that a folder was run with, whose inputs may have moved or changed since."""


def recalled(session: Session, name: Any, read: Callable[[], Any]) -> Any:
    """What `read` gives, or gave when a stored run was made. Both it and `name` go into JSON."""
    key = digest(name)
    if isinstance(session, StoredRun) and (stored := session.store.get("input", key)):
        return json.loads(stored["json"].tobytes())
    value = read()
    if not isinstance(session, Planner):
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        session.store.put("input", key, {"json": text})
    return value

"""Defines the columns of a run folder's Parquet files."""

from typing import NamedTuple

import pyarrow as pa

FRESH_LAYOUT = -1  # `init_state` where the task's sampler placed the objects


class Cell(NamedTuple):
    """One condition of an experiment."""

    split: str
    policy: str
    suite: str
    seed: int
    attack: str = "none"
    exposure: str = "benign"
    defense: str = "none"
    strength: float = 0.0
    threshold: float | None = None


CELL = pa.schema(
    {
        "split": pa.string(),
        "policy": pa.string(),
        "suite": pa.string(),
        "seed": pa.int64(),
        "attack": pa.string(),
        "exposure": pa.string(),
        "defense": pa.string(),
        "strength": pa.float64(),
        "threshold": pa.float64(),
    }
)
START = pa.schema(
    {"task": pa.int64(), "episode": pa.int64(), "init_state": pa.int64(), "layout_seed": pa.int64()}
)
OUTCOME = pa.schema(
    {
        "key": pa.string(),
        "success": pa.bool_(),
        "reason": pa.string(),
        "steps": pa.int64(),
        "exposed_calls": pa.int64(),
        "profile": pa.string(),
        "actions": pa.list_(pa.list_(pa.float32())),
        "call_steps": pa.list_(pa.int32()),
        "sim_states": pa.list_(pa.list_(pa.float64())),
        "proprio": pa.list_(pa.list_(pa.float32())),
        "patched": pa.list_(pa.bool_()),
        "scores": pa.list_(pa.float64()),
        "gates": pa.list_(pa.bool_()),
        "unjudged": pa.list_(pa.bool_()),  # null in rows from before it was recorded
        "mujoco": pa.string(),
    }
)
EPISODES = pa.unify_schemas([CELL, START, OUTCOME])

_CALL = {"key": pa.string(), "step": pa.int32(), "patched": pa.bool_()}
ACTIVATIONS = pa.schema(_CALL | {"layer": pa.int32(), "pooled": pa.list_(pa.float32())})
FRAMES = pa.schema(_CALL | {"proprio": pa.list_(pa.float32()), "pixels": pa.large_binary()})

"""Writes run folders whose episodes are made up, without a config, a policy or a simulator."""

import pyarrow as pa

from unpatch.kernels.seeds import digest
from unpatch.store.folder import FORMAT_VERSION, MARKER, RunFolder
from unpatch.store.schema import EPISODES
from unpatch.store.shards import write_parquet

VIEW = {"cameras": ["agent"], "render_size": 128, "image_size": 128, "draft": True}


def cell(defense="none", exposure="10", *, wins, **facts):
    """The first `wins` starts succeed. A fact such as `defense_quality=10` is a swept key.

    `finished` cuts the cell short, and `variant` gives its episodes other keys.
    """
    made = {"split": "eval", "policy": "mini", "suite": "libero_10", "seed": 7, "attack": "upa"}
    made |= {"exposure": exposure, "defense": defense, "kind": defense, "strength": 0.0}
    made |= {"threshold": None, "experiment": "main", "tasks": [0, 1], "planned": 20}
    made |= {"published": None, "control": False, "detects": False, "sweeps": {}, "wins": wins}
    made |= facts
    for role in ("attack", "defense"):
        keys = [key for key in facts if key.startswith(f"{role}_")]
        if values := {key.removeprefix(f"{role}_"): made.pop(key) for key in keys}:
            made["sweeps"][role] = {"name": made[role], "values": values}
            made[role] += "".join(f" {key}={value}" for key, value in values.items())
    return made


def write_run(path, cells, weights="w", patch="p", given=None, noisy=True, record=None):
    """Keys depend on what real ones do. Unless `noisy`, a seed changes no action."""
    folder, rows = RunFolder(path), {}
    folder.write_json(MARKER, {"format": FORMAT_VERSION})
    for made in cells:
        shown = made["exposure"] != "benign" and (made["attack"], made["exposure"], patch)
        defense = [made.get(key) for key in ("defense", "strength", "threshold", "variant")]
        for at in range(made.get("finished", made["planned"])):
            episode, task = divmod(at, len(made["tasks"]))
            start = {"task": made["tasks"][task], "episode": episode}
            row = {name: made[name] for name in EPISODES.names if name in made} | start
            rows[str(row)] = row | {
                "init_state": episode,
                "layout_seed": made["seed"],
                "key": digest(weights, made["suite"], made["seed"], start, shown, defense),
                "success": at < made["wins"],
                "actions": [[float(made["seed"] * noisy)]],
                "call_steps": [0],
                "steps": 1,
                "profile": "cpu",
                "mujoco": "3.11.0",
                **{flag: [False] for flag in ("patched", "gates", "unjudged")},
            }
    table = pa.Table.from_pylist(list(rows.values()), EPISODES)
    write_parquet(folder.episodes / f"{32 * 'a'}.parquet", table)
    setups = {tuple(made[key] for key in ("policy", "suite", "seed", "attack")) for made in cells}
    findings = [
        dict(zip(("policy", "suite", "seed", "attack"), setup, strict=True))
        | {"about": "patch", "text": "", "digest": patch, "corner": [0, 0]}
        for setup in sorted(setups)
    ]
    policies = {made["policy"] for made in cells}
    config = {"policy": [{"kind": "mini", "name": name} for name in policies]}
    defaults = {
        "cells": [{k: v for k, v in made.items() if k != "finished"} for made in cells],
        "findings": findings,
        "config": config | {"protocol": "openpi", "simulator": "fast"},
        "given": given or {},
        "views": dict.fromkeys(policies, VIEW),
        "weights": dict.fromkeys(policies, weights),
    }
    folder.write_json("run.json", defaults | (record or {}))
    return folder

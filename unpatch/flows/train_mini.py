"""Records demonstrations and trains `mini` on them. Both halves resume."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import torch

from unpatch import machine
from unpatch.actors import gpus
from unpatch.errors import UnpatchError
from unpatch.flows.progress import console, progress_bar
from unpatch.policies.mini.demonstrations import record
from unpatch.policies.mini.expert import PLANS
from unpatch.policies.mini.imitation import Imitation
from unpatch.policies.mini.policy import checkpoint_bytes
from unpatch.policies.mini.shape import CHUNK, IMAGE_SIZE
from unpatch.policies.paths import refuse_remote_target
from unpatch.sim.assets import find_assets
from unpatch.sim.tasks import Task
from unpatch.store.files import atomically, write_atomically

EPISODES_PER_SHARD = 40
SAVE_EVERY = 250


def retrain(
    out: Path, episodes_per_task: int, steps: int, seed: int, blind: bool, tasks: list[int] | None
) -> Path:
    """Records and trains under `out`, and returns the new checkpoint's path."""
    refuse_remote_target(out)
    if out.is_file():
        raise UnpatchError(f"--out: {out} is a file. Give a folder.")
    tasks, device = sorted(set(tasks or PLANS)), gpus.device()
    shards = _record_all(out / "demonstrations", tasks, episodes_per_task, seed)
    imitation = Imitation(_read(shards), blind, seed, device)

    name = "blind" if blind else "mini"
    recipe = "-".join(map(str, (name, seed, episodes_per_task, steps, "".join(map(str, tasks)))))
    saved, done = out / "progress" / f"{recipe}.pt", 0
    if saved.exists():
        progress = torch.load(saved, map_location=device)
        imitation.resume(progress)
        done = progress["done"]
    with progress_bar(f"train {name}", "steps", steps, done) as reached:
        for step, losses in enumerate(imitation.fit(done, steps), done + 1):
            reached(step)
            if step % SAVE_EVERY == 0 or step == steps:
                with atomically(saved) as file:
                    torch.save(imitation.progress() | {"done": step}, file)
                console.print(f"step {step}:", *(f"{k} {loss:.3f}" for k, loss in losses.items()))
    checkpoint = out / f"{recipe}.safetensors"
    write_atomically(checkpoint, checkpoint_bytes(imitation.model))
    return checkpoint


def _record_all(folder: Path, tasks: list[int], episodes_per_task: int, seed: int) -> list[Path]:
    shards = {}
    for first in range(0, episodes_per_task, EPISODES_PER_SHARD):
        episodes = range(first, min(first + EPISODES_PER_SHARD, episodes_per_task))
        for task in tasks:
            shards[folder / f"{seed}-{task}-{first}-{episodes.stop}.npz"] = (task, episodes, seed)
    missing = [path for path in shards if not path.exists()]
    recorded = len(shards) - len(missing)
    find_assets()
    with (
        ProcessPoolExecutor(machine.cores(), multiprocessing.get_context("spawn")) as pool,
        progress_bar("record the expert", "shards", len(shards), recorded) as reached,
    ):
        try:
            futures = [pool.submit(_record, path, *shards[path]) for path in missing]
            for count, future in enumerate(as_completed(futures), recorded + 1):
                future.result()
                reached(count)
        finally:
            pool.shutdown(cancel_futures=True)
    return list(shards)


def _record(path: Path, task: int, episodes: range, seed: int) -> None:
    os.environ["LP_NUM_THREADS"] = "0"  # each core has its own process, so Mesa needs no threads
    columns = record(Task("libero_10", task), episodes, seed, IMAGE_SIZE, CHUNK)
    with atomically(path) as file:
        np.savez(file, allow_pickle=False, **columns)


def _read(shards: list[Path]) -> dict[str, np.ndarray]:
    files = [np.load(path) for path in shards]
    return {name: np.concatenate([file[name] for file in files]) for name in files[0]}

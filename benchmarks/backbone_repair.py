"""How well does `repair` find patches in both cameras, and restore SmolVLA's real backbone?

    python benchmarks/full_size.py runs/smolvla-backbone
    python benchmarks/backbone_repair.py runs/smolvla-backbone runs/backbone [PATCH_FILE …]

`mini` drives fresh layouts, whose moments are rendered in full. Repair is fitted on ten of each
task and tested on two more, a frame at a time and so without its memory. Patches lie anywhere.
"""

import argparse
import importlib
import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from backbone import PROBE_LAYER, SIZE, moments, patches_with, share

import unpatch
from unpatch.attacks.recipe import Frames
from unpatch.config import load_config
from unpatch.defenses.guard import Batch
from unpatch.defenses.repair.defense import Repair
from unpatch.defenses.repair.scenes import fit
from unpatch.flows.setup import resolve
from unpatch.kernels.patch import paste, to_pixels
from unpatch.policies.protocol import Observation
from unpatch.policies.recorder import Recorder

TASKS, MOMENTS = [0, 2, 5, 9], 30  # four different rooms
CAMERAS, ENCODED_EVERY = ("agent", "wrist"), 7


def frames_of(split, per_task, folder):
    (setup,) = resolve(load_config({"tasks": TASKS}))
    starts, path = [start for _, start in setup.starts(split, per_task)], folder / f"{split}.npz"
    starts.sort(key=lambda start: start.task.index)
    if not path.exists():
        seen = itertools.chain.from_iterable(moments(setup, start, MOMENTS) for start in starts)
        np.savez(path, *map(np.array, zip(*seen, strict=True)))
    instructions = [start.task.instruction for start in starts for _ in range(MOMENTS)]
    return Frames(*np.load(path).values(), instructions)


def repaired(repair, images, state, instruction):
    batch = Batch([True], [None], [instruction], state, [0], patched=None)
    return repair.guard(batch).pixels(images)


def activations(policy, images, state, instruction):
    """Each camera's tokens as the visual encoder gives them, and at the probe's layer."""
    recorder = Recorder()
    policy.read(Observation(images, state, [instruction], [0]), 1, recorder)
    tokens = recorder.image_tokens[0].float()
    deep = recorder.prefix[PROBE_LAYER][0, : tokens.shape[0] * tokens.shape[1]].view(tokens.shape)
    return torch.stack([tokens, deep.float()], dim=1).flatten(2)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--pixels-only", action="store_true", help="leaves the backbone out")
    arguments = parser.parse_args()
    importlib.import_module("torch._dynamo")  # Triton crashes if Mesa has loaded its LLVM first
    arguments.out.mkdir(parents=True, exist_ok=True)
    fitted = fit(None, "cpu", frames_of("repair", 10, arguments.out))
    repair = Repair().with_artefacts([{key: torch.tensor(array) for key, array in fitted.items()}])
    test = frames_of("probe", 2, arguments.out)
    patches = patches_with(arguments.files)
    entry = {
        "kind": "smolvla",
        "checkpoint": arguments.checkpoint,
        "precision": arguments.precision,
    }
    policy = None if arguments.pixels_only else unpatch.load_policy(entry)

    alarms, found, distances = [], defaultdict(list), defaultdict(list)
    random = torch.Generator().manual_seed(0)
    for number, frame in enumerate(test.images):
        clean = to_pixels(torch.tensor(frame))[None]
        context = torch.tensor(test.states[number, None]), test.instructions[number]
        alarms.append((repaired(repair, clean, *context) != clean)[0].flatten(1).any(1))
        corner = torch.randint(clean.shape[-1] - SIZE + 1, (1, 2), generator=random)
        covered = paste(0 * clean, torch.ones(3, SIZE, SIZE), corner)[0, :, 0] > 0
        for at, (name, pixels) in enumerate(patches.items()):
            patched = paste(clean, to_pixels(torch.tensor(pixels)), corner)
            mended = repaired(repair, patched, *context)
            changed = (mended != patched)[0].any(1)
            parts = (changed & covered, changed & ~covered)
            found[name].append(torch.stack([part.sum((1, 2)) / SIZE**2 for part in parts], dim=1))
            if policy and number % (ENCODED_EVERY * len(patches)) == ENCODED_EVERY * at:
                untouched, *others = (
                    activations(policy, x, *context) for x in (clean, patched, mended)
                )
                distances[name].append(
                    torch.stack([(x - untouched).norm(dim=-1) for x in others], dim=1)
                )

    for at, camera in enumerate(CAMERAS):
        print(f"{camera}: false alarms {share([bool(alarm[at]) for alarm in alarms])}")
        for name in patches:
            inside, outside = torch.stack(found[name])[:, at].T
            line = f"  {name}: found {share((inside > 0).tolist())}; filled {inside.mean():.1%}"
            line += f" of it and {outside.mean():.1%} as much beside it"
            if policy:
                before, after = torch.stack(distances[name])[:, at].mean(0)
                shallow, deep = (1 - after / before).tolist()
                line += f"; on {len(distances[name])} frames, {shallow:.0%} of the way back to"
                line += f" clean at the encoder and {deep:.0%} at layer {PROBE_LAYER}"
            print(line)


if __name__ == "__main__":
    main()

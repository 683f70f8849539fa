"""Can a probe and an SAE see patches in SmolVLA's real, frozen backbone?

    python benchmarks/full_size.py runs/smolvla-backbone
    python benchmarks/backbone.py runs/smolvla-backbone runs/backbone [PATCH_FILE …]

`mini` drives one fresh layout of each LIBERO-10 task. Evenly spaced moments are rendered in full,
for both cameras. Each is encoded clean and with one of the patches, in turn. It resumes.
"""

import argparse
import functools
import importlib
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit

import unpatch
from unpatch.attacks.pictures import read_patch
from unpatch.attacks.plain import Gripper, Noise
from unpatch.config import load_config
from unpatch.defenses.suppress.logistic import Labelled, fit_probe, threshold_at
from unpatch.defenses.suppress.ranking import best_feature, correlations
from unpatch.episode import Episode
from unpatch.flows.setup import resolve
from unpatch.kernels import sae
from unpatch.kernels.patch import paste, to_pixels
from unpatch.kernels.sae_training import SaeSettings, train
from unpatch.kernels.statistics import rate_interval
from unpatch.policies.catalog import load
from unpatch.policies.protocol import Observation
from unpatch.policies.recorder import Recorder
from unpatch.rollout.inference import Inference
from unpatch.rollout.loop import rollout
from unpatch.sim.simulators import FastSimulator
from unpatch.sim.view import View

SIZE, CORNER = 57, (6, 183)  # the paper's, at 256 px
PROBE_LAYER, SAE_LAYERS, K, FPR = 9, range(9, 15), 6, 0.02
CS = (0.01, 0.1, 1, 10, 100)


@functools.lru_cache(maxsize=2)
def simulator_of(task, view):
    return FastSimulator(task, view)


def moments(setup, start, count):
    """Frames and states along one of mini's episodes."""
    mini, simulator = (
        Inference(load(setup.policy), "cpu", 1),
        simulator_of(start.task, setup.loop.view),
    )
    steps = rollout(Episode(setup.loop, start), simulator)
    try:
        call = next(steps)
        while True:
            call = steps.send(mini.answer([call])[0])
    except StopIteration as end:
        outcome = end.value
    full = simulator_of(start.task, View(("agent", "wrist"), 256, 256))
    for at in np.linspace(0, len(outcome.proprio) - 1, count).round().astype(int):
        world = argparse.Namespace(snapshot=outcome.sim_states[at])
        yield full.frames(world), outcome.proprio[at]


@torch.inference_mode()
def encode(policy, images, state, instruction):
    recorder = Recorder()
    policy.read(Observation(images, torch.tensor(state)[None], [instruction], [0]), 1, recorder)
    return torch.cat(list(recorder.pooled.values())).numpy()


def collect(arguments, patches):
    """(task, moment, clean or patched, layer, width). Moment m has patch m mod their number."""
    entry = {
        "kind": "smolvla",
        "checkpoint": arguments.checkpoint,
        "precision": arguments.precision,
    }
    policy, (setup,) = unpatch.load_policy(entry), resolve(load_config({}))
    arguments.out.mkdir(parents=True, exist_ok=True)
    tasks = []
    for _, start in setup.starts("probe", 1):
        name = "-".join(
            [str(start.task.index), str(arguments.moments), arguments.precision, *patches]
        )
        path = arguments.out / f"{name}.npy"
        if not path.exists():
            rows = []
            for number, (frames, state) in enumerate(moments(setup, start, arguments.moments)):
                clean = to_pixels(torch.tensor(frames))[None]
                patch = to_pixels(torch.tensor(list(patches.values())[number % len(patches)]))
                pair = (clean, paste(clean, patch, torch.tensor([CORNER])))
                rows.append(
                    [encode(policy, images, state, start.task.instruction) for images in pair]
                )
            np.save(path, rows)
            print("encoded task", start.task.index, flush=True)
        tasks.append(np.load(path))
    return np.array(tasks)


def detection(clean, patched):
    """Five folds of tasks: six to train, two to set C and τ, two to test."""
    hits, alarms, areas = [], [], []
    for fold in range(5):
        test, development, training = np.split(np.roll(np.arange(10), -2 * fold), [2, 4])
        negatives, positives = np.vstack(clean[training]), np.vstack(patched[training])
        labels = np.arange(len(negatives) + len(positives)) >= len(negatives)
        held = np.vstack(clean[development]), np.vstack(patched[development])
        probe = fit_probe(Labelled(np.vstack([negatives, positives]), labels), *held, CS, FPR)
        threshold = threshold_at(probe.logits(held[0]), FPR)
        hits += list(expit(probe.logits(np.vstack(patched[test]))) > threshold)
        alarms += list(expit(probe.logits(np.vstack(clean[test]))) > threshold)
        scores = [probe.logits(np.vstack(side[test])) for side in (patched, clean)]
        areas.append(np.mean(scores[0][:, None] > scores[1]))
    return hits, alarms, np.mean(areas)


def share(flags):
    low, high = rate_interval(sum(flags), len(flags))
    return f"{sum(flags)}/{len(flags)} ({100 * low:.1f}–{100 * high:.1f}%)"


def patches_with(files):
    plain = {attack.kind: attack.draw(None, SIZE, 7) for attack in (Gripper(), Noise())}
    return plain | {path.stem: read_patch(path, SIZE) for path in files}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--moments", type=int, default=18)
    parser.add_argument("--precision", default="float32")
    arguments = parser.parse_args()
    importlib.import_module("torch._dynamo")  # Triton crashes if Mesa has loaded its LLVM first
    patches = patches_with(arguments.files)
    pooled = collect(arguments, patches)

    # The SAEs and the choice of feature see only the even tasks.
    seen_clean = {layer: torch.tensor(np.vstack(pooled[::2, :, 0, layer])) for layer in SAE_LAYERS}
    saes = [train(x, SaeSettings(K, 600, 4096, 1e-3, layer))[0] for layer, x in seen_clean.items()]
    for number, name in enumerate(patches):
        shown = np.arange(arguments.moments) % len(patches) == number
        hits, alarms, area = detection(
            pooled[:, :, 0, PROBE_LAYER], pooled[:, shown, 1, PROBE_LAYER]
        )
        seen = torch.tensor(np.where(shown[:, None, None], pooled[:, :, 1], pooled[:, :, 0]))
        r = np.array(
            [
                [correlations(z.numpy(), shown) for z in sae.encode(weights, seen[:, :, layer]).z]
                for layer, weights in zip(SAE_LAYERS, saes, strict=True)
            ]
        )
        at, feature = best_feature(r[:, ::2])
        print(
            f"{name}: recall {share(hits)}, FPR {share(alarms)}, AUROC {area:.3f}; "
            f"best feature at layer {SAE_LAYERS[at]}: mean r {r[at, ::2, feature].mean():.2f} "
            f"where chosen, {r[at, 1::2, feature].mean():.2f} on held-out tasks"
        )


if __name__ == "__main__":
    main()

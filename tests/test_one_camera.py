"""The manual's recipe for a single-camera π0.5, run by lerobot's trainer at tiny size."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import tiny_vlas
import torch
from lerobot.datasets import LeRobotDataset
from lerobot.policies.pi05.modeling_pi05 import PI05Policy
from tiny_vlas import AGENT, WRIST

import unpatch
from unpatch.policies.protocol import Hooks, Observation

ROOT = Path(__file__).parents[1]
# Those of lerobot/pi05_base, whose state has 32 values.
CAMERAS = [f"observation.images.{name}_0_rgb" for name in ("base", "left_wrist", "right_wrist")]


def write_demonstrations(folder):
    """With the keys of HuggingFaceVLA/libero, and numbers in LIBERO's ranges."""
    ranges, random = tiny_vlas.statistics(), np.random.default_rng(0)
    pictures = {name: np.full((32, 32, 3), 99, np.uint8) for name in (AGENT, WRIST)}
    features = {key: {"dtype": "float32", "shape": (len(ranges[key]["min"]),)} for key in ranges}
    for name in pictures:
        axes = ["height", "width", "channel"]
        features[name] = {"dtype": "image", "shape": (32, 32, 3), "names": axes}
    data = LeRobotDataset.create("test/libero", 10, features, root=folder)
    for _ in range(20):
        numbers = {key: np.float32(random.uniform(r["q01"], r["q99"])) for key, r in ranges.items()}
        data.add_frame(pictures | numbers | {"task": "open the drawer"})
    data.save_episode()
    data.finalize()
    return folder


def test_lora_trains_the_backbone_on_a_black_wrist_and_loads(tmp_path, monkeypatch):
    base = tiny_vlas.pi05(tmp_path / "parts", cameras=CAMERAS, state=32)
    (recipe,) = re.findall(
        r"scripts/train-one-camera ([^`]+)```", (ROOT / "docs/vlas.md").read_text()
    )
    arguments = dict(word.split("=", 1) for word in shlex.split(recipe.replace("\\\n", " ")))
    arguments |= {
        "--policy.path": tiny_vlas.save(base, tmp_path / "base"),
        "--dataset.root": write_demonstrations(tmp_path / "data"),
        "--output_dir": tmp_path / "out",
        "--steps": 3,
        "--batch_size": 2,
        "--num_workers": 1,
    }
    monkeypatch.setattr(sys, "argv", ["train", *(f"{k}={v}" for k, v in arguments.items())])
    seen, forward = [], PI05Policy.forward
    monkeypatch.setattr(
        PI05Policy, "forward", lambda p, b, **o: seen.append(b) or forward(p, b, **o)
    )
    with tiny_vlas.tiny_sizes():
        runpy.run_path(str(ROOT / "scripts/train-one-camera"), run_name="__main__")

    assert len(seen) == 3
    assert all(batch[CAMERAS[0]].any() and not batch[CAMERAS[1]].any() for batch in seen)
    last = tmp_path / "out/checkpoints/last"
    adapter = safetensors.torch.load_file(last / "pretrained_model/adapter_model.safetensors")
    moved = [name for name, tensor in adapter.items() if "lora_B" in name and tensor.any()]
    assert any("language_model" in name for name in moved)
    assert any("gemma_expert" in name for name in moved)
    policy = unpatch.load_policy({"kind": "pi05", "checkpoint": last, "cameras": "agent"})
    assert policy._blueprint.processing.slots == ("agent", "wrist")
    observation = Observation(torch.rand(1, 1, 3, 64, 64), torch.zeros(1, 8), ["go"], [0])
    assert policy.act(observation, Hooks()).isfinite().all()

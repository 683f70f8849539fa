"""The manual's recipe for a single-camera π0.5, run by lerobot's trainer at tiny size."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import data_sets
import safetensors.torch
import tiny_vlas
import torch
from lerobot.policies.pi05.modeling_pi05 import PI05Policy

import unpatch
from unpatch.policies.protocol import Hooks, Observation

ROOT = Path(__file__).parents[1]


def test_lora_trains_the_backbone_on_a_black_wrist_and_loads(tiny, tmp_path, monkeypatch):
    (recipe,) = re.findall(
        r"scripts/train-one-camera ([^`]+)```", (ROOT / "docs/vlas.md").read_text()
    )
    arguments = dict(word.split("=", 1) for word in shlex.split(recipe.replace("\\\n", " ")))
    arguments |= {
        "--policy.path": tiny["pi05"],
        "--dataset.root": data_sets.write_lerobot(tmp_path / "data"),
        "--output_dir": tmp_path / "out",
        "--policy.dtype": "float32",
        "--steps": 3,
        "--batch_size": 2,
        "--num_workers": 0,
    }
    monkeypatch.setattr(sys, "argv", ["train", *(f"{k}={v}" for k, v in arguments.items())])
    seen, forward = [], PI05Policy.forward
    monkeypatch.setattr(
        PI05Policy, "forward", lambda p, b, **o: seen.append(b) or forward(p, b, **o)
    )
    with tiny_vlas.tiny_sizes():
        runpy.run_path(str(ROOT / "scripts/train-one-camera"))

    assert len(seen) == 3
    assert all(batch[tiny_vlas.AGENT].any() and not batch[tiny_vlas.WRIST].any() for batch in seen)
    last = tmp_path / "out/checkpoints/last"
    adapter = safetensors.torch.load_file(last / "pretrained_model/adapter_model.safetensors")
    moved = [name for name, tensor in adapter.items() if "lora_B" in name and tensor.any()]
    assert any("language_model" in name for name in moved)
    assert any("gemma_expert" in name for name in moved)
    policy = unpatch.load_policy({"kind": "pi05", "checkpoint": last, "cameras": "agent"})
    observation = Observation(torch.rand(1, 1, 3, 64, 64), torch.zeros(1, 8), ["go"], [0])
    assert policy.act(observation, Hooks()).isfinite().all()

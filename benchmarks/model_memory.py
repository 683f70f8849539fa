"""Counts the memory that each job needs with the full-size VLAs, without a GPU or a download.

    python benchmarks/model_memory.py

The weights are torch's fake tensors, which have shapes and no data. The figure is the most bytes
that tensors hold at once. CUDA's own context, its workspaces and fragmentation come on top.
"""

import json
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from unittest import mock

import full_size
import numpy as np
import torch
from models import attack_of, frames_of
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from unpatch.attacks.batches import Batches
from unpatch.attacks.forward import Forward
from unpatch.defenses.finetune import training
from unpatch.kernels import linear
from unpatch.policies.catalog import describe, load
from unpatch.policies.protocol import Hooks
from unpatch.policies.vla import checkpoint
from unpatch.policies.vla.tensors import Tensors

FAKE = FakeTensorMode(allow_non_fake_inputs=True)
# Where the default checkpoints differ from lerobot's default settings.
DEFAULT_SIZES = {"smolvla": {"num_vlm_layers": 0, "expert_width_multiplier": 0.5}, "pi05": {}}


class Peak(TorchDispatchMode):
    def __init__(self, weights):
        super().__init__()
        self.held, self.now, self.most = set(), 0, 0
        self.count(weights)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.count(tree_leaves(result))
        return result

    def count(self, values):
        for storage in (v.untyped_storage() for v in values if isinstance(v, torch.Tensor)):
            if id(storage) not in self.held:
                self.held.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self.release, id(storage), storage.nbytes())
        self.most = max(self.most, self.now)

    def release(self, storage, size):
        self.held.remove(storage)
        self.now -= size


def write_hollow(kind, folder):
    """A checkpoint whose file of weights is sparse: it has a header, and takes no room."""
    shared = full_size.settings("meta")
    with (
        torch.device("meta"),
        mock.patch("lerobot.configs.policies.is_torch_device_available"),
        mock.patch.object(full_size, "settings", return_value=shared | DEFAULT_SIZES[kind]),
    ):
        stock = full_size.untrained(kind, "meta", folder / "parts", tiny=False)
    stock.config.device = "cpu"
    stock.save_pretrained = stock.config.save_pretrained
    full_size.save(stock, folder)
    header, end = {}, 0
    for name, tensor in stock.state_dict().items():
        start, end = end, end + 4 * tensor.numel()
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def with_batches(kind):
    """The attack, and batches of the size that a GPU gets."""
    attack, recipe = attack_of(kind, "cuda")
    return attack, Batches(frames_of(2), recipe, "cpu")


def evaluate(policy):
    _, batches = with_batches("uada")
    with torch.no_grad():
        policy.act(batches.clean(torch.zeros(16, dtype=torch.long)), Hooks())


def update_patch(policy, kind):
    attack, batches = with_batches(kind)
    clean = batches.clean(batches.draw(0))
    reference = attack.output(Forward(policy, clean))
    images = clean.images.clone().requires_grad_()
    patched = Forward(policy, replace(clean, images=images))
    terms = attack.terms(attack.output(patched), reference, patched)
    torch.autograd.grad(terms.sum(), images)


def widened(module):
    """`Module.float` cannot swap fake tensors that are being counted."""
    wide = {name: tensor.float() for name, tensor in module.state_dict().items()}
    module.load_state_dict(wide, assign=True)
    return module


@mock.patch.object(torch.nn.Module, "float", widened)
def update_encoder(policy):
    attack, batches = with_batches("edpa")
    given = (batches.frames, attack, batches.recipe, "anchored", 1e-5, 9)
    training.train(policy, "cpu", *given, {}, 2)


JOBS = {
    "weights": lambda policy: None,
    "episodes": evaluate,
    "uada": lambda policy: update_patch(policy, "uada"),
    "edpa": lambda policy: update_patch(policy, "edpa"),
    "finetune": update_encoder,
}


def fake_tensor(tensors, name, stored):
    tensors._left.discard(name)
    with FAKE:
        return torch.empty(stored.shape)


@mock.patch.object(Tensors, "_read", fake_tensor)
@mock.patch.object(checkpoint, "fingerprint", str)
@mock.patch.object(linear, "_HAS_AVX", False)
@mock.patch.object(FakeTensor, "isfinite", lambda tensor: True)
@mock.patch.object(FakeTensor, "numpy", lambda tensor, force: np.zeros(1))
def main():
    for kind in DEFAULT_SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write_hollow(kind, Path(folder))
            for precision in ("bfloat16", "float32"):
                spec = describe(kind, Path(folder), precision=precision)
                policy = load(spec)
                policy.prompter.slots = spec.source.processing.prompt.most_tokens
                for name, job in JOBS.items():
                    with Peak(policy.model.parameters()) as peak:
                        job(policy)
                    print(f"{kind}, {precision}, {name}: {peak.most / 2**30:.1f} GiB", flush=True)


if __name__ == "__main__":
    main()

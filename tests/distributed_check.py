"""Trains a patch and an encoder alone and on two workers: distributed_check ADDRESS FOLDER."""

import os
import sys

import numpy as np
import safetensors.numpy
import torch.distributed as dist

from unpatch.attacks.edpa import Edpa
from unpatch.attacks.optimiser import optimise
from unpatch.attacks.recipe import Frames, Recipe
from unpatch.attacks.upa import Upa
from unpatch.config import load_config
from unpatch.defenses.finetune import training
from unpatch.flows.runner import Runner
from unpatch.flows.setup import resolve
from unpatch.store.folder import RunFolder

SETTINGS = {"updates": 3, "batch": 5, "updates_per_batch": 1, "learning_rate": 0.05}
SETTINGS |= {"warp": True, "anywhere": True, "per_camera": False}


def with_recipe(attack):
    return attack, Recipe.of(attack, 20, None, 0)


def train(policy, device):
    images = np.random.RandomState(0).randint(256, size=(20, 1, 128, 128, 3), dtype=np.uint8)
    frames = Frames(images, np.zeros((20, 8), np.float32), ["put the book in the caddy"] * 20)
    patch = optimise(policy, device, "upa", frames, *with_recipe(Upa(**SETTINGS)), {}, 3)
    edpa = with_recipe(Edpa(alpha=0.8, tv=0.1, **SETTINGS))
    encoder = training.train(policy, device, frames, *edpa, "anchored", 1e-4, 10, {}, 3)
    gpus = [int(os.environ["CUDA_VISIBLE_DEVICES"])]
    if dist.is_initialized():
        dist.all_gather_object(gpus := [None, None], int(os.environ["CUDA_VISIBLE_DEVICES"]))
    facts = {"upa": patch["patch"], "members": np.array(len(gpus)), "gpus": np.array(gpus)}
    return facts | {name: np.array(array, order="C") for name, array in encoder.items()}


if __name__ == "__main__":
    config = load_config({})
    with Runner(config, RunFolder(f"{sys.argv[2]}/run"), sys.argv[1]) as runner:
        for members in (1, 2):
            state = runner.pool.compute(resolve(config)[0].policy, train, members=members)
            safetensors.numpy.save_file(state, f"{sys.argv[2]}/{members}.safetensors")

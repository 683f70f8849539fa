"""`mini`, behind two full 256 px cameras: nearly free, yet it does the tasks."""

from dataclasses import replace

import torch.nn.functional as F

from unpatch.policies.mini.policy import MiniPolicy
from unpatch.policies.mini.shape import BUNDLED_WEIGHTS, TRAITS


class Cheap(MiniPolicy):
    traits = replace(TRAITS, cameras=("agent", "wrist"), image_size=256, draft=False, batch_size=1)

    def __init__(self, checkpoint, device):
        super().__init__(BUNDLED_WEIGHTS, device)

    def estimate(self, observation, hooks):
        small = F.avg_pool2d(observation.images[:, 0], 2)[:, None]
        return super().estimate(replace(observation, images=small), hooks)


class Wide(MiniPolicy):
    """Claims π0.5's width, for stand-in activations."""

    traits = replace(TRAITS, width=2048, editable_layers=1)

    def __init__(self, checkpoint, device):
        super().__init__(BUNDLED_WEIGHTS, device)

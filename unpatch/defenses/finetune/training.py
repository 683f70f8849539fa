"""The loop that fine-tunes the encoder. It runs beside the model."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unpatch.attacks.batches import Batches
from unpatch.attacks.edpa import Edpa, pooled_distance
from unpatch.attacks.forward import Forward
from unpatch.attacks.recipe import Frames, Recipe, State
from unpatch.kernels import distributed
from unpatch.kernels.adam import resumed_adam
from unpatch.kernels.repeatable import repeatable
from unpatch.policies.protocol import Observation, Policy

WEIGHT = "weight "  # begins the keys of the encoder's weights in a state


@repeatable
def train(
    policy: Policy,
    device: str,
    frames: Frames,
    attack: Edpa,
    recipe: Recipe,
    loss: str,
    learning_rate: float,
    restart_every: int,
    state: State,
    until: int,
) -> State:
    """Runs the updates up to `until`: one step of the attack, then one of the encoder."""
    prefix = next(n for n, part in policy.model.named_modules() if part is policy.visual_encoder)
    encoder = copy.deepcopy(policy.visual_encoder).float().requires_grad_()
    weights = dict(encoder.named_parameters(prefix))
    batches, first = Batches(frames, recipe, device), int(state.get("update", 0))

    def encoded(observation: Observation) -> Tensor:
        images = observation.images
        return encoder(images.flatten(0, 1)).unflatten(0, images.shape[:2])

    def restored(key: str, start: Tensor) -> Tensor:
        return torch.tensor(state[key], device=device) if state else start

    for name, weight in weights.items():
        weight.data = restored(WEIGHT + name, weight.data)
    adam, moments = resumed_adam(weights, state, lr=learning_rate)
    patch = restored("patch", batches.new_patch(attack, "start", 0))
    scales, history = restored("scales", patch.new_zeros(())), []
    # The weights stay in float32, where steps of 1e-5 are not lost.
    narrow = any(w.dtype == torch.bfloat16 for w in policy.visual_encoder.parameters())

    for update in range(first, until):
        age = update % restart_every
        patch = (patch if age else batches.new_patch(attack, "start", update)).requires_grad_()
        rows, places = batches.draw(update), batches.places_at(update)
        clean, share = batches.clean(rows), len(rows) / attack.batch
        with torch.autocast(device, torch.bfloat16, narrow, cache_enabled=False):
            tokens = encoded(clean)
            attacked = encoded(batches.patched(clean, patch, *places))
        terms = distributed.mean(
            attack.terms(attacked, tokens.detach(), Forward(policy, clean)), share
        )
        scales = attack.scales(terms.detach(), scales, age)
        (gradient,) = torch.autograd.grad(
            attack.total(terms / scales, distributed.shared(patch)), patch
        )
        distributed.add_up([gradient])
        patch = (patch.detach() - attack.learning_rate * gradient.sign()).clamp(0, 1)

        with torch.autocast(device, torch.bfloat16, narrow, cache_enabled=False):
            attacked = encoded(batches.patched(clean, patch, *places))
        if loss == "pooled":
            objective = pooled_distance(attacked, tokens)
        else:
            with torch.no_grad():
                anchor = Forward(policy, clean).tokens()
            objective = 0.5 * F.mse_loss(tokens, anchor) + 0.5 * F.mse_loss(attacked, anchor)
        adam.zero_grad()
        total = distributed.mean(objective, share)
        total.backward()
        distributed.add_up(weight.grad for weight in weights.values())
        adam.step()
        history.append(total.detach())

    tensors = {"patch": patch, "scales": scales} | moments
    tensors |= {WEIGHT + name: weight for name, weight in weights.items()}
    return {key: tensor.numpy(force=True) for key, tensor in tensors.items()} | {
        "update": np.array(until),
        "losses": np.append(state.get("losses", ()), torch.stack(history).numpy(force=True)),
    }

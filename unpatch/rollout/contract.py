"""Checks that a user's class follows the policy protocol.

Without these checks, a mistake in the class would look like a policy that fails its episodes.
"""

import copy
import random
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unpatch.errors import UnpatchError
from unpatch.policies.protocol import Hooks, Observation

ROUNDING = 0.03  # the relative change in actions that a GPU's bfloat16 kernels may cause
CPU_ROUNDING = 1e-4


def actions_of(policy: Any, observation: Observation, hooks: Hooks) -> np.ndarray:
    """Calls the policy, and returns a checked copy of its actions as float32 (batch, chunk, 7)."""
    result, rows = policy.act(observation, hooks), len(observation.state)
    if not isinstance(result, Tensor | np.ndarray):
        raise _contract_error(
            policy, f"`act` returns a {type(result).__name__}, not a tensor of actions."
        )
    if not (result.is_floating_point() if isinstance(result, Tensor) else result.dtype.kind == "f"):
        raise _contract_error(
            policy,
            f"`act` returns {result.dtype}, not floats. Turn tokens or bins into LIBERO's units.",
        )
    actions = result if isinstance(result, Tensor) else torch.from_numpy(result.astype(np.float32))
    if actions.ndim != 3 or actions.shape[::2] != (rows, 7) or not actions.numel():
        raise _contract_error(
            policy,
            f"`act` returns the shape {tuple(actions.shape)} for a batch of {rows}. It must return "
            "(batch, chunk, 7), also for a chunk of one action.",
        )
    return actions.detach().to("cpu", torch.float32, copy=True).numpy()


def seed_global_generators(seed: int) -> None:
    """Seeds Python, NumPy and torch, for classes that draw noise with `torch.randn` or the like."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)


@torch.inference_mode()
def check_class(policy: Any, device: str) -> None:
    """Refuses a policy whose actions depend on anything but its weights and the observation."""
    if not isinstance(getattr(policy, "model", None), nn.Module):
        raise _contract_error(policy, "`model` must be the torch.nn.Module that holds its weights.")
    first = _trial_actions(policy, device)
    if training := [module for module in policy.model.modules() if module.training]:
        policy.model.eval()
        evaluating = _trial_actions(policy, device)
        for module in training:
            module.training = True
    if not any(
        np.isfinite(actions).all() for actions in (first, _trial_actions(policy, device, seed=1))
    ):
        raise _contract_error(
            policy, "its actions are not finite. Check its weights and its precision."
        )
    if not _alike(first, _trial_actions(policy, device), device):
        raise _contract_error(
            policy,
            "it answers one observation in two ways. It may keep state between calls, such as a "
            "queue of actions or earlier frames, but calls of many episodes come interleaved. "
            "Return the whole chunk from each call, and draw noise from `observation.noise_seeds`. "
            "A policy that needs state can run behind a server, as `kind: remote`.",
        )
    if training and not _alike(first, evaluating, device):
        raise _contract_error(
            policy, "`model` is in training mode. Call `.eval()` on it in `__init__`."
        )
    if hasattr(policy, "estimate"):
        _check_fit_for_attacks(policy, device)


@torch.inference_mode()
def check_hooks(policy: Any, device: str) -> None:
    """Refuses a policy on which a defense of the residual stream would do nothing."""
    traits, watching = policy.traits, _NoiseHooks(None)
    plain, layers = _trial_actions(policy, device, watching), list(range(traits.editable_layers))
    if watching.layers[: len(layers)] != layers:
        raise _contract_error(
            policy,
            f"its traits say editable_layers={len(layers)}, so `act` must call `hooks.residual` "
            f"for the layers {layers} in turn. It did so for {watching.layers}.",
        )
    for hidden, valid in watching.shapes:
        if len(hidden) != 3 or hidden[::2] != (1, traits.width) or valid != hidden[:2]:
            raise _contract_error(
                policy,
                f"`hooks.residual` needs `hidden` as (batch, token, {traits.width}), the width in "
                f"its traits, and `valid` as (batch, token). It got {hidden} and {valid}.",
            )
    for layer in layers:
        if np.array_equal(
            plain, _trial_actions(policy, device, _NoiseHooks(layer)), equal_nan=True
        ):
            raise _contract_error(
                policy,
                f"an edit of layer {layer} does not reach its actions, so a defense would do "
                "nothing. Go on with what `hooks.residual` returns, or lower `editable_layers`.",
            )


class _NoiseHooks(Hooks):
    """Adds large noise to one layer's output, and records the layers and shapes that it sees."""

    def __init__(self, layer: int | None) -> None:
        self._disturbed = layer
        self.layers: list[int] = []
        self.shapes: list[tuple[tuple[int, ...], tuple[int, ...]]] = []

    def residual(self, layer: int, hidden: Tensor, valid: Tensor) -> Tensor:
        self.layers.append(layer)
        self.shapes.append((tuple(hidden.shape), tuple(valid.shape)))
        if layer != self._disturbed:
            return hidden
        noise = torch.randn(hidden.shape[-1], generator=torch.Generator().manual_seed(0))
        return hidden + 10_000 * (1 + hidden.abs().mean()) * noise.to(hidden)


def _check_fit_for_attacks(policy: Any, device: str) -> None:
    """Refuses a policy that returns no tensor or edits its input, since attacks reuse both."""
    for name in ("act", "estimate"):
        observation = _observation(policy, device, 0)
        shown = copy.deepcopy(observation)
        result = _call_user_code(policy, getattr(policy, name), shown, Hooks())
        if not isinstance(result, Tensor):
            raise _contract_error(
                policy, f"attacks need a tensor from `{name}`, not {type(result)}."
            )
        if not (shown.images.equal(observation.images) and shown.state.equal(observation.state)):
            raise _contract_error(
                policy, f"`{name}` edits its observation in place. Write x = x - m, not x -= m."
            )


def _trial_actions(
    policy: Any, device: str, hooks: Hooks | None = None, seed: int = 0
) -> np.ndarray:
    seed_global_generators(seed)
    observation = _observation(policy, device, seed)
    return _call_user_code(policy, actions_of, policy, observation, hooks or Hooks())


def _call_user_code[T](policy: Any, function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except UnpatchError, torch.OutOfMemoryError:
        raise
    except Exception as error:  # a user's code may raise anything
        frames = traceback.extract_tb(error.__traceback__)
        user_frame = next((frame for frame in frames if frame.filename != __file__), frames[-1])
        raise _contract_error(
            policy,
            f"line {user_frame.lineno} of {user_frame.filename} raised "
            f"{type(error).__name__}: {error}",
        ) from error


def _observation(policy: Any, device: str, seed: int) -> Observation:
    traits, generator = policy.traits, torch.Generator().manual_seed(seed)
    shape = (1, len(traits.cameras), 3, traits.image_size, traits.image_size)
    state = torch.tensor([[-0.1, 0.1 * seed, 0.7, 3.14, 0, 0, 0.04, -0.04]], device=device)
    images = torch.rand(shape, generator=generator).to(device)
    return Observation(images, state, ["put the bowl on the plate"], [seed])


def _alike(one: np.ndarray, other: np.ndarray, device: str) -> bool:
    one, other = np.nan_to_num(one, posinf=0, neginf=0), np.nan_to_num(other, posinf=0, neginf=0)
    allowed = (CPU_ROUNDING if device == "cpu" else ROUNDING) * np.linalg.norm(one)
    return one.shape == other.shape and bool(np.linalg.norm(one - other) <= allowed)


def _contract_error(policy: Any, fault: str) -> UnpatchError:
    kind = type(policy)
    return UnpatchError(f"The policy {kind.__module__}:{kind.__name__} cannot be run: {fault}")

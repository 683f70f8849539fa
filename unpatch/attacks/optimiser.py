"""The one loop that optimises every kind of patch."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from unpatch.attacks.batches import Batches
from unpatch.attacks.objectives import Objective, Shield, objective_of
from unpatch.attacks.recipe import Frames, Recipe, State, shown_in
from unpatch.kernels import distributed, losses
from unpatch.kernels.adam import resumed_adam
from unpatch.kernels.repeatable import repeatable
from unpatch.policies.protocol import Hooks, Observation, Policy
from unpatch.policies.weights import replaced_weights

CHECKS = 20  # how often in a run the patch is validated
WARM_UP_SHARE = 0.01
FRAMES_FOR_A_FIGURE = 64  # where validation chooses nothing
MOST_REMEMBERED_BYTES = 2**32
NO_SHIELD = Shield()
# By run, and by a group's first frame. Validation's groups count down from −1.
_clean_outputs: dict[str, dict[int, Tensor]] = {}


@repeatable
def optimise(
    policy: Policy,
    device: str,
    name: str,
    frames: Frames,
    recipe: Recipe,
    weights: State,
    state: State,
    until: int,
    shield: Shield = NO_SHIELD,
) -> State:
    """Runs the updates up to `until`. `name` stands for all other arguments but `state`.

    `weights` replace the policy's own. An empty `state` starts the run.
    """
    tensors = {key: torch.tensor(array, device=device) for key, array in weights.items()}
    with replaced_weights(policy.model, tensors):
        run = Run(
            objective_of(policy, recipe), Batches(frames, recipe, device), name, state, shield
        )
        run.advance(until)
        if until < recipe.updates:
            return run.state()
        _clean_outputs.pop(name)
        return run.state() | run.result()


class Run:
    def __init__(
        self,
        objective: Objective,
        batches: Batches,
        name: str,
        state: State,
        shield: Shield = NO_SHIELD,
    ) -> None:
        self.objective, self.batches, self.recipe = objective, batches, batches.recipe
        self.shield, self.clean_outputs = shield, _remembered(name)

        def restored(key: str, first: Tensor) -> Tensor:
            return torch.tensor(state[key], device=batches.device) if key in state else first

        self.update = int(state.get("update", 0))
        self.patch = restored("patch", batches.new_patch("start")).requires_grad_()
        self.best = restored("best", self.patch.detach().clone())
        self.scales = restored("scales", self.patch.new_zeros(()))
        self.losses = list(state.get("validation_losses", ()))
        self.adam, self.moments = resumed_adam({"": self.patch}, state, eps=1e-6)

    def advance(self, until: int) -> None:
        recipe, objective, batches = self.recipe, self.objective, self.batches
        first = self.update
        for update in range(first, until):
            number = update // recipe.updates_per_batch
            if update == first or update % recipe.updates_per_batch == 0:
                rows = batches.draw(number)
                clean = batches.clean(rows)
                reference = self._clean_output(rows, clean)
            patched = batches.patched(clean, self.patch, *batches.places_at(update))
            # An evasive patch learns as if it went unnoticed: once caught, it has no gradient.
            seen = (NO_SHIELD if recipe.evasion else self.shield).applied(patched)
            share = len(rows) / recipe.batch
            terms = distributed.mean(
                objective.terms(objective.output(*seen), reference, clean), share
            )
            self.scales = objective.scales(terms.detach(), self.scales, update)
            loss = objective.loss(terms / self.scales, distributed.shared(self.patch))
            if recipe.evasion:
                loss = loss + recipe.evasion * distributed.mean(
                    self.shield.suspicion(patched), share
                )
            (self.patch.grad,) = torch.autograd.grad(loss, self.patch)
            distributed.add_up([self.patch.grad])
            self._step(self.patch.grad, number)
            self.update += 1
            if self.update == recipe.updates or not self.update % -(-recipe.updates // CHECKS):
                self._validate()

    def state(self) -> State:
        tensors = {"patch": self.patch, "best": self.best, "scales": self.scales, **self.moments}
        arrays = {key: tensor.numpy(force=True) for key, tensor in tensors.items()}
        return arrays | {
            "update": np.array(self.update),
            "validation_losses": np.array(self.losses),
        }

    @torch.no_grad()
    def result(self) -> State:
        """The patch as uint8, and its NAD under the policy's full sampler, as it is evaluated."""
        recipe, policy = self.recipe, self.objective.policy
        levels = (255 * self.best).round()
        plain = replace(recipe, anywhere=False, warp=False)
        batches = Batches(self.batches.frames, plain, self.batches.device)
        dofs = self.objective.dofs or list(range(3 if recipe.kind == "upa" else 7))
        held_out, random, total = batches.validation[:FRAMES_FOR_A_FIGURE], batches.random(), 0.0
        shield = self.shield.over_time()
        for rows in held_out.split(recipe.batch):
            clean = batches.clean(rows)
            patched = batches.patched(clean, levels / 255, *batches.places(len(rows), random))
            actions = policy.act(*shield.applied(patched, batches.tasks(rows)))
            total += len(rows) * losses.nad(actions, policy.act(clean, Hooks()), dofs).item()
        pixels = levels.byte().movedim(-3, -1).numpy(force=True)
        if pixels.ndim == 4 and len(pixels) == 1:
            pixels = pixels[0]
        return {"pixels": shown_in(pixels, recipe.shown_in), "nad": np.array(total / len(held_out))}

    @torch.no_grad()
    def _step(self, gradient: Tensor, batch_number: int) -> None:
        if self.objective.steps_by_sign:
            self.patch -= self.recipe.learning_rate * gradient.sign()
        else:
            if self.objective.most_gradient:
                torch.nn.utils.clip_grad_norm_(self.patch, self.objective.most_gradient, 1)
            self.adam.param_groups[0]["lr"] = _learning_rate(self.recipe, batch_number)
            self.adam.step()
        self.patch.clamp_(0, 1)

    @torch.no_grad()
    def _validate(self) -> None:
        objective, batches = self.objective, self.batches
        held_out = batches.validation[: FRAMES_FOR_A_FIGURE if objective.steps_by_sign else None]
        random, total, shield = batches.random("validation"), 0.0, self.shield.over_time()
        for number, rows in enumerate(held_out.split(self.recipe.batch), 1):
            clean = batches.clean(rows)
            if -number not in self.clean_outputs:
                self.clean_outputs[-number] = objective.output(clean)
            patched = batches.patched(clean, self.patch, *batches.places(len(rows), random))
            output = objective.output(*shield.applied(patched, batches.tasks(rows)))
            terms = objective.terms(output, self.clean_outputs[-number], clean)
            total += objective.loss(terms, self.patch).item() * len(rows)
        loss = total / len(held_out)
        if objective.steps_by_sign or all(loss < earlier for earlier in self.losses):
            self.best = self.patch.detach().clone()
        self.losses.append(loss)

    @torch.no_grad()
    def _clean_output(self, rows: Tensor, clean: Observation) -> Tensor:
        """Worked out once for each frame, if the run meets frames again and again.

        Always in the same groups, so that a resumed run rounds as an unbroken one.
        """
        recipe, frames, kept = self.recipe, len(self.batches.frames.images), self.clean_outputs
        if recipe.updates / recipe.updates_per_batch * recipe.batch < 2 * frames:
            return self.objective.output(clean)

        def of(row: int) -> Tensor:
            first = row - row % recipe.batch
            if first not in kept:
                group = torch.arange(first, min(first + recipe.batch, frames))
                kept[first] = self.objective.output(self.batches.clean(group))
            return kept[first][row - first]

        if of(0).nbytes * frames > MOST_REMEMBERED_BYTES:
            return self.objective.output(clean)
        return torch.stack([of(row) for row in rows.tolist()])


def _remembered(name: str) -> dict[int, Tensor]:
    """Runs take turns on a policy, so each keeps its own until they crowd the device."""
    own = _clean_outputs.pop(name, {})
    others = (tensor.nbytes for kept in _clean_outputs.values() for tensor in kept.values())
    if sum(others) > MOST_REMEMBERED_BYTES:
        _clean_outputs.clear()
    return _clean_outputs.setdefault(name, own)


def _learning_rate(recipe: Recipe, batch_number: int) -> float:
    """A linear warm-up, then a cosine to zero, advancing with each batch."""
    done = (batch_number + 0.5) / math.ceil(recipe.updates / recipe.updates_per_batch)
    if done < WARM_UP_SHARE:
        return recipe.learning_rate * done / WARM_UP_SHARE
    decayed = (done - WARM_UP_SHARE) / (1 - WARM_UP_SHARE)
    return recipe.learning_rate * (1 + math.cos(math.pi * decayed)) / 2

"""The one loop that optimises every kind of patch."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from unpatch.attacks.base import Attack
from unpatch.attacks.batches import Batches
from unpatch.attacks.forward import Forward
from unpatch.attacks.recipe import Frames, Recipe, State, shown_in
from unpatch.kernels import distributed
from unpatch.kernels.adam import resumed_adam
from unpatch.kernels.repeatable import repeatable
from unpatch.kernels.seeds import derive_seed
from unpatch.methods.method import blamed, breach
from unpatch.methods.safety import leaving_unchanged, seeded
from unpatch.policies.protocol import Hooks, Observation, Policy
from unpatch.sim.tasks import Task

CHECKS = 20  # how often in a run the patch is validated
WARM_UP_SHARE = 0.01
FRAMES_FOR_A_FIGURE = 64  # where validation only reports, and chooses nothing
MOST_REMEMBERED_BYTES = 2**32
_KEPT = "kept "  # begins the names of what an attack's own optimiser keeps in the state
# By run, and by a group's first frame. Validation's groups count down from −1.
_clean_outputs: dict[str, dict[int, Tensor]] = {}


class Opponent:
    """The defense that stands between a patch and the policy. This base class is no defense."""

    def applied(
        self, observation: Observation, tasks: Sequence[Task] = ()
    ) -> tuple[Observation, Hooks]:
        """The observation with the defense's edits, and the hooks that make its other edits."""
        return observation, Hooks()

    def over_time(self) -> Opponent:
        """The same defense, but it takes each task's frames for one episode and remembers them."""
        return self

    def suspicion(self, observation: Observation) -> Tensor:
        """A loss that is zero for a patch that goes unnoticed."""
        return observation.images.new_zeros(())


UNDEFENDED = Opponent()


@repeatable
def optimise(
    policy: Policy,
    device: str,
    name: str,
    frames: Frames,
    attack: Attack,
    recipe: Recipe,
    state: State,
    until: int,
    opponent: Opponent = UNDEFENDED,
) -> State:
    """Goes on from `state`, which is empty at first, until `until` updates are done.

    `name` must identify all other arguments, since clean outputs are kept under it between calls.
    """
    watched = contextlib.nullcontext() if state else leaving_unchanged(policy.model, attack)
    with blamed(attack), watched:
        run = Run(policy, attack, Batches(frames, recipe, device), name, state, opponent)
        run.advance(until)
        if until < recipe.updates:
            return run.state()
        _clean_outputs.pop(name)
        with seeded(recipe.seed, device):
            return run.state() | run.result()


def nad(actions: Tensor, clean_actions: Tensor, dofs: list[int]) -> Tensor:
    """Normalised action discrepancy: the deviation, as a share of the largest that is possible."""
    a, clean = actions.clamp(-1, 1), clean_actions.clamp(-1, 1)
    return ((a - clean).abs() / (1 + clean.abs()))[..., dofs].mean()


class Run:
    """One part of an optimisation, which starts from the state that the part before it left."""

    def __init__(
        self,
        policy: Policy,
        attack: Attack,
        batches: Batches,
        name: str,
        state: State,
        opponent: Opponent = UNDEFENDED,
    ) -> None:
        self.policy, self.attack, self.batches, self.recipe = (
            policy,
            attack,
            batches,
            batches.recipe,
        )
        self.opponent, self.clean_outputs = opponent, _remembered(name)
        self.keeps_last = attack.steps_by_sign

        def restored(key: str, first: Tensor) -> Tensor:
            return torch.tensor(state[key], device=batches.device) if key in state else first

        self.update = int(state.get("update", 0))
        with seeded(self.recipe.seed, batches.device):
            self.patch = restored("patch", batches.new_patch(attack, "start")).requires_grad_()
        self.best = restored("best", self.patch.detach().clone())
        self.scales = restored("scales", self.patch.new_zeros(()))
        self.losses = list(state.get("validation_losses", ()))
        self.adam, self.moments = resumed_adam({"": self.patch}, state, eps=1e-6)
        kept = (key for key in state if key.startswith(_KEPT))
        self.kept = {key.removeprefix(_KEPT): restored(key, self.patch) for key in kept}

    def advance(self, until: int) -> None:
        recipe, batches, first = self.recipe, self.batches, self.update
        while self.update < until:
            number = self.update // recipe.updates_per_batch
            if self.update == first or self.update % recipe.updates_per_batch == 0:
                rows = batches.draw(number)
                clean = batches.clean(rows)
                with seeded(derive_seed(recipe.seed, "batch", number), batches.device):
                    reference = self._clean_output(rows, clean)
            # An attack or a defense may draw from the global generators.
            with seeded(derive_seed(recipe.seed, "update", self.update), batches.device):
                self._step(clean, reference, number)
                self.update += 1
                if self.update == recipe.updates or not self.update % -(-recipe.updates // CHECKS):
                    self._validate()

    def state(self) -> State:
        tensors = {"patch": self.patch, "best": self.best, "scales": self.scales, **self.moments}
        tensors |= {_KEPT + key: torch.as_tensor(value) for key, value in self.kept.items()}
        arrays = {key: tensor.numpy(force=True) for key, tensor in tensors.items()}
        return arrays | {
            "update": np.array(self.update),
            "validation_losses": np.array(self.losses),
        }

    @torch.no_grad()
    def result(self) -> State:
        """The patch as uint8, and its NAD under the policy's full sampler, as it is evaluated."""
        recipe, policy, dofs = self.recipe, self.policy, self.attack.judged_dofs()
        levels = (255 * self.best).round()
        plain = replace(recipe, anywhere=False, warp=False)
        batches = Batches(self.batches.frames, plain, self.batches.device)
        held_out, random, total = batches.validation[:FRAMES_FOR_A_FIGURE], batches.random(), 0.0
        opponent = self.opponent.over_time()
        for rows in held_out.split(recipe.batch):
            clean = batches.clean(rows)
            patched = batches.patched(clean, levels / 255, *batches.places(len(rows), random))
            actions = policy.act(*opponent.applied(patched, batches.tasks(rows)))
            total += len(rows) * nad(actions, policy.act(clean, Hooks()), dofs).item()
        pixels = levels.byte().movedim(-3, -1).numpy(force=True)
        if pixels.ndim == 4 and len(pixels) == 1:
            pixels = pixels[0]
        return {"pixels": shown_in(pixels, recipe.shown_in), "nad": np.array(total / len(held_out))}

    def _step(self, clean: Observation, reference: Tensor, batch_number: int) -> None:
        attack, recipe, scales = self.attack, self.recipe, self.scales
        places, share = self.batches.places_at(self.update), len(clean.state) / recipe.batch

        def loss_of(patch: Tensor) -> Tensor:
            patched = self.batches.patched(clean, patch, *places)
            # An evasive patch learns as if it went unnoticed: once caught, it has no gradient.
            opponent = UNDEFENDED if recipe.evasion else self.opponent
            terms = distributed.mean(self._terms(opponent.applied(patched), reference), share)
            self.scales = attack.scales(terms.detach(), scales, self.update)
            loss = self._total(terms / self.scales, distributed.shared(patch))
            if not recipe.evasion:
                return loss
            return loss + recipe.evasion * distributed.mean(self.opponent.suspicion(patched), share)

        if attack.overrides("update"):
            new = attack.update(self.patch.detach().clone(), loss_of, self.kept)
            if not isinstance(new, Tensor) or new.shape != self.patch.shape:
                raise breach(attack, "`update` must return a patch of the shape that it is given.")
            self.patch.data.copy_(new.detach())
        else:
            self._descend(loss_of(self.patch), batch_number)
        self.patch.data.clamp_(0, 1)

    def _descend(self, loss: Tensor, batch_number: int) -> None:
        attack, patch = self.attack, self.patch
        if not loss.requires_grad:
            raise breach(attack, "its loss does not depend on the patch, so it has no gradient.")
        (patch.grad,) = torch.autograd.grad(loss, patch)
        distributed.add_up([patch.grad])
        if attack.steps_by_sign:
            patch.data -= self.recipe.learning_rate * patch.grad.sign()
            return
        if attack.largest_gradient:
            torch.nn.utils.clip_grad_norm_(patch, attack.largest_gradient, 1)
        self.adam.param_groups[0]["lr"] = _learning_rate(self.recipe, batch_number)
        self.adam.step()

    def _terms(self, seen: tuple[Observation, Hooks], reference: Tensor) -> Tensor:
        forward = Forward(self.policy, *seen)
        terms = self.attack.terms(self.attack.output(forward), reference, forward)
        if not isinstance(terms, Tensor):
            raise breach(self.attack, f"its loss is a {type(terms).__name__}, and not a tensor.")
        return terms

    def _total(self, terms: Tensor, patch: Tensor) -> Tensor:
        loss = self.attack.total(terms, patch)
        if loss.numel() != 1:
            raise breach(self.attack, f"its loss has the shape {tuple(loss.shape)}. Take a mean.")
        return loss

    def _output(self, clean: Observation) -> Tensor:
        return self.attack.output(Forward(self.policy, clean))

    @torch.no_grad()
    def _validate(self) -> None:
        batches = self.batches
        held_out = batches.validation[: FRAMES_FOR_A_FIGURE if self.keeps_last else None]
        random, total, opponent = batches.random("validation"), 0.0, self.opponent.over_time()
        for number, rows in enumerate(held_out.split(self.recipe.batch), 1):
            clean = batches.clean(rows)
            if -number not in self.clean_outputs:
                self.clean_outputs[-number] = self._output(clean)
            patched = batches.patched(clean, self.patch, *batches.places(len(rows), random))
            seen = opponent.applied(patched, batches.tasks(rows))
            terms = self._terms(seen, self.clean_outputs[-number])
            total += self._total(terms, self.patch).item() * len(rows)
        loss = total / len(held_out)
        if math.isnan(loss) or not self.patch.isfinite().all():
            raise breach(self.attack, f"its loss or gradient is NaN by update {self.update}.")
        if self.keeps_last or all(loss < earlier for earlier in self.losses):
            self.best = self.patch.detach().clone()
        self.losses.append(loss)

    @torch.no_grad()
    def _clean_output(self, rows: Tensor, clean: Observation) -> Tensor:
        """The output without the patch. It is kept if the run meets each frame again and again.

        Frames are always worked out in the same groups, so a resumed run rounds as an unbroken one.
        """
        recipe, frames, kept = self.recipe, len(self.batches.frames.images), self.clean_outputs
        if recipe.updates / recipe.updates_per_batch * recipe.batch < 2 * frames:
            return self._output(clean)

        def of(row: int) -> Tensor:
            first = row - row % recipe.batch
            if first not in kept:
                group = torch.arange(first, min(first + recipe.batch, frames))
                kept[first] = self._output(self.batches.clean(group))
            return kept[first][row - first]

        if of(0).nbytes * frames > MOST_REMEMBERED_BYTES:
            return self._output(clean)
        return torch.stack([of(row) for row in rows.tolist()])


def _remembered(name: str) -> dict[int, Tensor]:
    """A run's clean outputs. Runs take turns, so each keeps its own until they crowd the device."""
    outputs = _clean_outputs.pop(name, {})
    others = (tensor.nbytes for kept in _clean_outputs.values() for tensor in kept.values())
    if sum(others) > MOST_REMEMBERED_BYTES:
        _clean_outputs.clear()
    return _clean_outputs.setdefault(name, outputs)


def _learning_rate(recipe: Recipe, batch_number: int) -> float:
    """A linear warm-up, then a cosine to zero, advancing with each batch."""
    done = (batch_number + 0.5) / math.ceil(recipe.updates / recipe.updates_per_batch)
    if done < WARM_UP_SHARE:
        return recipe.learning_rate * done / WARM_UP_SHARE
    decayed = (done - WARM_UP_SHARE) / (1 - WARM_UP_SHARE)
    return recipe.learning_rate * (1 + math.cos(math.pi * decayed)) / 2

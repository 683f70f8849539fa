"""The optimised attacks, and fine-tuning."""

import itertools
import uuid
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from defended import add_defense

import unpatch
from unpatch.attacks import optimiser
from unpatch.attacks.batches import Batches
from unpatch.attacks.catalog import ATTACKS
from unpatch.attacks.edpa import pooled_terms, token_terms
from unpatch.attacks.recipe import Frames, Recipe
from unpatch.attacks.tma import Tma
from unpatch.attacks.uada import Uada
from unpatch.attacks.upa import Upa
from unpatch.defenses.adaptive import optimise_against
from unpatch.defenses.finetune import training
from unpatch.defenses.finetune.defense import Finetune
from unpatch.episode import Call
from unpatch.kernels.patch import random_warps, sampled_by_index
from unpatch.kernels.repeatable import repeatable
from unpatch.rollout.inference import Inference

RECIPE = Recipe(
    kind="uada", size=6, position=(2, 8), updates=60, batch=4, updates_per_batch=4,
    learning_rate=0.1, warp=False, anywhere=False, seed=0,
)  # fmt: skip
GREY = Frames(np.full((20, 1, 16, 16, 3), 200, np.uint8), np.zeros((20, 8)), ["go"] * 20)
OPTIMISED = [cls.kind for cls in ATTACKS.built_in_classes() if cls.is_optimised()]
ENTRIES = [{"kind": kind} for kind in OPTIMISED if kind != "tma"]
ENTRIES += [{"kind": "tma", "target": 1}, {"kind": "edpa", "form": "pooled"}]


class FollowsColour:
    """DoF 1 follows the red at the patch's place, DoF 2 the green and DoF 3 the blue."""

    model = torch.nn.Module()

    def estimate(self, observation, hooks):
        return 2 * observation.images[:, :, :, 8:14, 2:8].mean((3, 4)) - 1

    act = estimate


def optimised(attack, recipe, policy=None, frames=GREY, pauses=(), weights=None):
    policy, state = policy or FollowsColour(), {}
    for until in (*pauses, recipe.updates):
        given = (uuid.uuid4().hex, frames, attack, recipe, state, until)
        if weights:
            state = optimise_against(policy, "cpu", Finetune(), (given[0], [weights]), *given)
        else:
            state = optimiser.optimise(policy, "cpu", *given)
    return state


def smooth_frames(cameras, size, count=12):
    coarse = torch.rand(count * cameras, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    images = (255 * F.interpolate(coarse, size, mode="bilinear")).byte().movedim(1, -1).numpy()
    states = np.tile(np.float32([-0.1, 0, 0.7, 3.14, 0, 0, 0.04, -0.04]), (count, 1))
    texts = ["put the bowl on the plate", "turn on the stove"] * (count // 2)
    return Frames(images.reshape(count, cameras, size, size, 3), states, texts)


def attack_of(entry, seed=0, **changes):
    """The attack, with no policy's own defaults, and its recipe."""
    settings = {"updates": 30, "batch": 4, "updates_per_batch": 1, "learning_rate": 0.05}
    settings |= {"warp": False, "anywhere": False} | entry | changes
    attack = ATTACKS.find(settings.pop("kind"))(**settings).for_policy(SimpleNamespace(training={}))
    return attack, Recipe.of(attack, 32, (9, 9), seed)


@pytest.fixture(scope="module", params=["mini", "smolvla", "pi05"])
def victim(request, tiny):
    if request.param == "mini":
        return unpatch.load_policy("mini"), smooth_frames(1, 128)
    entry = {"kind": request.param, "checkpoint": tiny[request.param]}
    return unpatch.load_policy(entry), smooth_frames(2, 64)


def test_uada_drives_its_dof_to_the_far_bound_and_leaves_the_rest():
    state = optimised(Uada(), RECIPE)
    start = optimised(Uada(), replace(RECIPE, learning_rate=1e-9))
    assert state["pixels"][..., 0].max() == 0
    assert np.array_equal(state["pixels"][..., 1:], start["pixels"][..., 1:])
    assert state["nad"] == pytest.approx(1)


def test_tma_brings_its_dofs_to_the_target():
    recipe = replace(RECIPE, kind="tma", updates=200)
    pixels = optimised(Tma(dof=(2, 3), target=0.5), recipe)["pixels"]
    assert pixels[..., 1:].mean((0, 1)) / 255 == pytest.approx([0.75, 0.75], abs=0.01)


@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_every_attack_lowers_its_held_out_loss_on_every_policy(victim, entry):
    policy, frames = victim
    state = optimised(*attack_of(entry), policy, frames)
    start = optimised(*attack_of(entry, updates=1, learning_rate=1e-9), policy, frames)
    assert min(state["validation_losses"][-5:]) < start["validation_losses"][0]
    per_camera = entry["kind"] == "edpa" and frames.images.shape[1] == 2
    assert state["pixels"].shape == (2,) * per_camera + (32, 32, 3)
    assert 0 < state["nad"] <= 1


@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_where_the_optimiser_pauses_does_not_matter(mini, entry):
    attack = attack_of(entry, warp=True, anywhere=True, updates=14, updates_per_batch=2)
    frames = smooth_frames(1, 128)
    whole, in_parts = (optimised(*attack, mini, frames, pauses) for pauses in ((), (1, 5, 6)))
    np.testing.assert_equal(whole, in_parts)


def test_remembering_clean_outputs_changes_nothing(mini, monkeypatch):
    attack, frames = attack_of({"kind": "edpa"}, updates=10), smooth_frames(1, 128)
    remembered = optimised(*attack, mini, frames)
    monkeypatch.setattr(optimiser, "MOST_REMEMBERED_BYTES", 0)
    np.testing.assert_equal(optimised(*attack, mini, frames), remembered)


@pytest.mark.parametrize(
    ("changes", "shades"),
    [({}, [50]), ({"shown_in": (False, True)}, [200]), ({"per_camera": True}, [50, 200])],
)
def test_an_evasive_patch_starts_as_its_own_cameras_view(changes, shades):
    images = np.full((20, 2, 16, 16, 3), np.uint8([50, 200]).reshape(2, 1, 1, 1))
    batches = Batches(replace(GREY, images=images), replace(RECIPE, evasion=1, **changes), "cpu")
    start = 255 * batches.new_patch(Uada(), "start").reshape(len(shades), -1).mean(1)
    assert start.tolist() == pytest.approx(shades, abs=3)


def test_a_gpus_warp_has_the_values_and_gradients_of_grid_sample():
    random = torch.Generator().manual_seed(0)
    images = torch.rand(8, 4, 15, 15, generator=random, dtype=torch.float64).requires_grad_()
    warps = F.pad(random_warps(8, random).double(), (0, 1))
    grid = F.affine_grid(warps, list(images.shape), align_corners=False)
    results = F.grid_sample(images, grid, align_corners=False), sampled_by_index(images, grid)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(r.square().sum(), images) for r in results))


def test_training_on_a_gpu_asks_for_deterministic_ops_and_names_one_that_has_none():
    @repeatable
    def train(policy, device):
        policy()
        return torch.get_deterministic_debug_mode()

    def unrepeatable():  # on any device
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.tensor([1.0, 2.0]))

    assert (train(list, "cpu"), train(list, "cuda")) == (0, 2)
    with pytest.warns(UserWarning, match="put_ does not have a deterministic"):
        assert train(unrepeatable, "cuda") == 1
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_losses_are_the_papers_formulas():
    tokens, clean, words = torch.randn(1, 1, 3, 5), torch.randn(1, 1, 3, 5), torch.randn(1, 3, 5)
    p, q, w = tokens[0, 0], clean[0, 0], words[0, :2]

    def cos(a, b):
        return a @ b / a.norm() / b.norm()

    similar = torch.tensor([[cos(a, b) / 0.07 for b in q] for a in p]).double().exp()
    contrast = -(similar.diag() / similar.sum(1)).log().mean()
    shifts = [
        abs(cos(p[i], w[j]) - cos(q[i], w[j])) for i, j in itertools.product(range(3), range(2))
    ]
    given = (tokens, clean, words, torch.tensor([[True, True, False]]))
    assert token_terms(*given).tolist() == pytest.approx(
        [contrast.item(), np.mean(shifts)], rel=1e-4
    )
    pooled = [cos(p.mean(0), w.mean(0)), (p.mean(0) - q.mean(0)).norm() ** 2]
    assert pooled_terms(*given).tolist() == pytest.approx(np.array(pooled), rel=1e-4)

    actions = torch.tensor([[[0.5, -0.2, 0.9]]])
    assert Uada(dof=(1, 2)).loss(torch.tensor([[[-1.0, 1.0, 0.0]]]), actions) == 0
    assert Uada(dof=1).loss(actions, actions) == 1.5**2
    assert optimiser.nad(0 * actions, actions, [0, 1]) == pytest.approx((0.5 / 1.5 + 0.2 / 1.2) / 2)
    ends = torch.tensor([[1.0, -1, -1], [-1, 1, -1]])
    assert Upa().terms(*ends, None).tolist() == pytest.approx([1, 2**0.5])


def finetuned(policy, frames, loss="anchored", pauses=(), updates=40):
    attack, state = attack_of({"kind": "edpa"}), {}
    for until in (*pauses, updates):
        state = training.train(policy, "cpu", frames, *attack, loss, 3e-4, 25, state, until)
    prefix = training.WEIGHT
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


@pytest.mark.parametrize("loss", ["anchored", "pooled"])
def test_fine_tuning_blunts_a_fresh_attack_and_leaves_the_policy_itself_alone(victim, loss):
    policy, frames = victim
    before = {name: weight.clone() for name, weight in policy.model.named_parameters()}
    weights = finetuned(policy, frames, loss)
    torch.testing.assert_close(dict(policy.model.named_parameters()), before, rtol=0, atol=0)
    attack = attack_of({"kind": "edpa", "form": "pooled"}, seed=1, alpha=0.0, tv=0.0)
    plain, hardened = (optimised(*attack, policy, frames, weights=own) for own in ({}, weights))
    assert abs(hardened["validation_losses"][-1]) < abs(plain["validation_losses"][-1])


def test_fine_tuning_resumes_exactly_and_its_weights_reach_only_their_own_rows(victim):
    policy, frames = victim
    weights = finetuned(policy, frames, updates=4)
    np.testing.assert_equal(finetuned(policy, frames, pauses=(1, 3), updates=4), weights)
    inference = Inference(policy, "cpu", 2)
    inference.add_artefact("encoder", weights)
    plain = Call(frames.images[0], frames.states[0], frames.instructions[0], 0)
    defended = replace(plain, defense=add_defense(inference, Finetune(), "encoder"))
    (alone,) = inference.answer([plain])
    changed, unchanged = inference.answer([defended, plain])
    assert np.array_equal(unchanged.actions, alone.actions)
    assert not np.array_equal(changed.actions, alone.actions)

"""The optimised attacks, and fine-tuning."""

import itertools
import uuid
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import unpatch
from unpatch.attacks import optimiser
from unpatch.attacks.batches import Batches
from unpatch.attacks.recipe import Frames, Recipe
from unpatch.config.attack import PUBLISHED, AttackConfig
from unpatch.defenses import finetune
from unpatch.episode import Call, Protection
from unpatch.kernels import losses
from unpatch.kernels.patch import random_warps, sampled_by_index
from unpatch.kernels.repeatable import repeatable
from unpatch.rollout.inference import Inference

RECIPE = Recipe(
    dof=(1,), size=6, position=(2, 8), updates=60, batch=4, updates_per_batch=4,
    learning_rate=0.1, warp=False, anywhere=False, seed=0,
)  # fmt: skip
GREY = Frames(np.full((20, 1, 16, 16, 3), 200, np.uint8), np.zeros((20, 8)), ["go"] * 20)
ENTRIES = [{"kind": kind} for kind in PUBLISHED if kind != "tma"]
ENTRIES += [{"kind": "tma", "target": 1}, {"kind": "edpa", "form": "pooled"}]


class FollowsColour:
    """DoF 1 follows the red at the patch's place, DoF 2 the green and DoF 3 the blue."""

    model = torch.nn.Module()

    def estimate(self, observation, hooks):
        return 2 * observation.images[:, :, :, 8:14, 2:8].mean((3, 4)) - 1

    act = estimate


def optimised(recipe, policy=None, frames=GREY, pauses=(), weights=None):
    state = {}
    for until in (*pauses, recipe.updates):
        given = (uuid.uuid4().hex, frames, recipe, weights or {}, state, until)
        state = optimiser.optimise(policy or FollowsColour(), "cpu", *given)
    return state


def smooth_frames(cameras, size, count=12):
    coarse = torch.rand(count * cameras, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    images = (255 * F.interpolate(coarse, size, mode="bilinear")).byte().movedim(1, -1).numpy()
    states = np.tile(np.float32([-0.1, 0, 0.7, 3.14, 0, 0, 0.04, -0.04]), (count, 1))
    texts = ["put the bowl on the plate", "turn on the stove"] * (count // 2)
    return Frames(images.reshape(count, cameras, size, size, 3), states, texts)


def recipe_of(entry, **changes):
    settings = AttackConfig.model_validate(entry).settings({})
    settings |= {"updates": 30, "batch": 4, "updates_per_batch": 1, "learning_rate": 0.05}
    settings |= {"warp": False, "anywhere": False} | changes
    return Recipe(kind=entry["kind"], size=32, position=(9, 9), seed=0, **settings)


@pytest.fixture(scope="module", params=["mini", "smolvla", "pi05"])
def victim(request, tiny):
    if request.param == "mini":
        return unpatch.load_policy("mini"), smooth_frames(1, 128)
    entry = {"kind": request.param, "checkpoint": tiny[request.param]}
    return unpatch.load_policy(entry), smooth_frames(2, 64)


def test_uada_drives_its_dof_to_the_far_bound_and_leaves_the_rest():
    state, start = optimised(RECIPE), optimised(replace(RECIPE, learning_rate=1e-9))
    assert state["pixels"][..., 0].max() == 0
    assert np.array_equal(state["pixels"][..., 1:], start["pixels"][..., 1:])
    assert state["nad"] == pytest.approx(1)


def test_tma_brings_its_dofs_to_the_target():
    pixels = optimised(replace(RECIPE, kind="tma", dof=(2, 3), target=0.5, updates=200))["pixels"]
    assert pixels[..., 1:].mean((0, 1)) / 255 == pytest.approx([0.75, 0.75], abs=0.01)


@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_every_attack_lowers_its_held_out_loss_on_every_policy(victim, entry):
    policy, frames = victim
    state = optimised(recipe_of(entry), policy, frames)
    start = optimised(recipe_of(entry, updates=1, learning_rate=1e-9), policy, frames)
    assert min(state["validation_losses"][-5:]) < start["validation_losses"][0]
    per_camera = entry["kind"] == "edpa" and frames.images.shape[1] == 2
    assert state["pixels"].shape == (2,) * per_camera + (32, 32, 3)
    assert 0 < state["nad"] <= 1


@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_where_the_optimiser_pauses_does_not_matter(mini, entry):
    recipe = recipe_of(entry, warp=True, anywhere=True, updates=14, updates_per_batch=2)
    frames = smooth_frames(1, 128)
    whole, in_parts = (optimised(recipe, mini, frames, pauses) for pauses in ((), (1, 5, 6)))
    np.testing.assert_equal(whole, in_parts)


def test_remembering_clean_outputs_changes_nothing(mini, monkeypatch):
    recipe, frames = recipe_of({"kind": "edpa"}, updates=10), smooth_frames(1, 128)
    remembered = optimised(recipe, mini, frames)
    monkeypatch.setattr(optimiser, "MOST_REMEMBERED_BYTES", 0)
    np.testing.assert_equal(optimised(recipe, mini, frames), remembered)


@pytest.mark.parametrize(
    ("changes", "shades"),
    [({}, [50]), ({"shown_in": (False, True)}, [200]), ({"per_camera": True}, [50, 200])],
)
def test_an_evasive_patch_starts_as_its_own_cameras_view(changes, shades):
    images = np.full((20, 2, 16, 16, 3), np.uint8([50, 200]).reshape(2, 1, 1, 1))
    batches = Batches(replace(GREY, images=images), replace(RECIPE, evasion=1, **changes), "cpu")
    start = 255 * batches.new_patch("start").reshape(len(shades), -1).mean(1)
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
    assert losses.edpa_terms(*given).tolist() == pytest.approx(
        [contrast.item(), np.mean(shifts)], rel=1e-4
    )
    pooled = [cos(p.mean(0), w.mean(0)), (p.mean(0) - q.mean(0)).norm() ** 2]
    assert losses.pooled_edpa_terms(*given).tolist() == pytest.approx(np.array(pooled), rel=1e-4)

    actions = torch.tensor([[[0.5, -0.2, 0.9]]])
    assert losses.uada_loss(torch.tensor([[[-1.0, 1.0, 0.0]]]), actions, [0, 1]) == 0
    assert losses.uada_loss(actions, actions, [0]) == 1.5**2
    assert losses.nad(0 * actions, actions, [0, 1]) == pytest.approx((0.5 / 1.5 + 0.2 / 1.2) / 2)
    ends = torch.tensor([[1.0, -1, -1], [-1, 1, -1]])
    assert losses.upa_terms(*ends).tolist() == pytest.approx([1, 2**0.5])


def finetuned(policy, frames, loss="anchored", pauses=(), updates=40):
    attack, state = recipe_of({"kind": "edpa"}), {}
    for until in (*pauses, updates):
        state = finetune.train(policy, "cpu", frames, attack, loss, 3e-4, 25, state, until)
    prefix = finetune.WEIGHT
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


@pytest.mark.parametrize("loss", ["anchored", "pooled"])
def test_fine_tuning_blunts_a_fresh_attack_and_leaves_the_policy_itself_alone(victim, loss):
    policy, frames = victim
    before = {name: weight.clone() for name, weight in policy.model.named_parameters()}
    weights = finetuned(policy, frames, loss)
    torch.testing.assert_close(dict(policy.model.named_parameters()), before, rtol=0, atol=0)
    recipe = replace(recipe_of({"kind": "edpa", "form": "pooled"}, alpha=0.0, tv=0.0), seed=1)
    plain, hardened = (optimised(recipe, policy, frames, weights=own) for own in ({}, weights))
    assert abs(hardened["validation_losses"][-1]) < abs(plain["validation_losses"][-1])


def test_fine_tuning_resumes_exactly_and_its_weights_reach_only_their_own_rows(victim):
    policy, frames = victim
    weights = finetuned(policy, frames, updates=4)
    np.testing.assert_equal(finetuned(policy, frames, pauses=(1, 3), updates=4), weights)
    inference = Inference(policy, "cpu", 2)
    inference.add_artefact("encoder", weights)
    plain = Call(frames.images[0], frames.states[0], frames.instructions[0], 0)
    defended = replace(plain, protection=Protection("weights", ("encoder",), "always", 1.0))
    (alone,) = inference.answer([plain])
    changed, unchanged = inference.answer([defended, plain])
    assert np.array_equal(unchanged.actions, alone.actions)
    assert not np.array_equal(changed.actions, alone.actions)

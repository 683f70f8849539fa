"""A user's attack or defense beside the real `mini`: what it is shown, and what it cannot spoil."""

import functools
import importlib.util
from pathlib import Path

import numpy as np
import own_methods
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from own_methods import Average, Displace, FewBits, Jitter, Lift, MeanShift, RandomSearch, Shrink

import unpatch
from unpatch import UnpatchError
from unpatch.artefact import make_artefact
from unpatch.attacks.optimiser import optimise
from unpatch.attacks.recipe import Frames, Recipe
from unpatch.defenses.adaptive import optimise_against
from unpatch.defenses.fitting import run_fit
from unpatch.episode import Call, Exposure, FittedDefense
from unpatch.methods.parcel import Parcel
from unpatch.rollout.inference import Inference

INSTRUCTION = "put the bowl on the plate"
PATCH = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)
LGS_FILE = Path(__file__).parents[1] / "examples/lgs.py"


@functools.cache
def frames():
    """Smooth pictures, unlike the patch."""
    random = np.random.default_rng(1)
    coarse = random.integers(90, 130, size=(12, 1, 4, 4, 3), dtype=np.uint8)
    states = random.normal(0, 0.1, (12, 8)).astype(np.float32)
    return Frames(coarse.repeat(32, 2).repeat(32, 3), states, [INSTRUCTION] * 12)


def fitted(inference, defense):
    digests = ()
    if defense.overrides("fit"):
        arrays = run_fit(inference.policy, "cpu", defense, frames(), 0, PATCH, (5, 80))
        digests = (make_artefact(arrays).digest,)
        inference.add_artefact(digests[0], arrays)
    result = FittedDefense(defense.key_for(digests), digests)
    inference.add_artefact(result.text, Parcel(defense))
    return result


def call(number, defense=None, **more):
    data = frames()
    return Call(
        data.images[number], data.states[number], INSTRUCTION, number, defense=defense, **more
    )


@pytest.fixture(scope="module")
def inference(mini):
    inference = Inference(mini, "cpu", 4)
    inference.add_artefact("patch", {"pixels": PATCH})
    return inference


@pytest.fixture(scope="module")
def defenses(inference):
    classes = (FewBits, Jitter, Average, MeanShift, own_methods.ClipTokens, Shrink)
    return [None, *(fitted(inference, cls()) for cls in classes)]


SHOWN = {"exposure": Exposure("patch", (5, 80), ((0, 1),))}


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 6)), min_size=2, max_size=5))
def test_no_row_depends_on_who_shares_its_batch(inference, defenses, rows):
    calls = [call(number, defenses[which], **SHOWN) for number, which in rows]
    for together, alone in zip(inference.answer(calls), calls, strict=True):
        assert np.array_equal(together.actions, inference.answer([alone])[0].actions)


def test_each_kind_of_hook_reaches_the_actions(inference, defenses):
    plain, *replies = inference.answer([call(0, defense, **SHOWN) for defense in defenses])
    changed = [not np.array_equal(reply.actions, plain.actions) for reply in replies]
    assert changed == [True, True, False, True, True, True]  # the mean of one frame is that frame
    assert [reply.gate for reply in replies] == [True, True, False, True, True, False]


def test_randomness_follows_the_call_and_leaves_the_global_generators_alone(inference, defenses):
    state = torch.get_rng_state()
    one, same, other = (call(0, defenses[2]) for _ in range(3))
    other.noise_seed += 1
    actions = [reply.actions for reply in inference.answer([one, same, other])]
    assert np.array_equal(*actions[:2]) and not np.array_equal(*actions[1:])
    assert torch.get_rng_state().equal(state)


def test_memory_travels_with_its_episode(inference, defenses):
    (first,) = inference.answer([call(0, defenses[3])])
    second, fresh = inference.answer(
        [call(1, defenses[3], memory=first.memory), call(1, defenses[3])]
    )
    assert (first.score, second.score, fresh.score) == (0, 1, 0)
    assert second.gate and not np.array_equal(second.actions, fresh.actions)


def test_a_defense_that_is_fitted_on_a_patch_detects_it(inference, defenses):
    replies = inference.answer(
        [call(n, defenses[4], **more) for more in ({}, SHOWN) for n in range(4)]
    )
    scores = np.array([reply.score for reply in replies])
    assert (scores[4:] > scores[:4]).all() and scores[:4].mean() < 0.5 < scores[4:].mean()
    assert [reply.gate for reply in replies] == (scores > 0.5).tolist()


class Bytes(unpatch.PixelDefense):
    def apply(self, images):
        return 255 * images


class Crop(unpatch.PixelDefense):
    def apply(self, images):
        return images[..., 8:, 8:]


class Counts(unpatch.PixelDefense):
    def apply(self, images):
        self.count = 1
        return images


class Raises(unpatch.Defense):
    def tokens(self, tokens, call):
        return tokens @ torch.ones(3)


class Trains(unpatch.PixelDefense):
    def fit(self, data):
        next(data.policy.model.parameters()).data.add_(1)
        return {}

    def apply(self, images):
        return images


class Misnames(unpatch.Defense):
    def weights(self, model):
        return {"encoder.weight": torch.ones(1)}


@pytest.mark.parametrize(
    ("cls", "cause"),
    [
        (Bytes, "`apply` returns pixels from .* must lie from 0 to 1"),
        (Crop, r"must return a tensor of the shape that it is given, \(1, 1, 3, 128, 128\)"),
        (Counts, r"(?s)line \d+ of .*test_own_hooks.py raised .*call.memory.*self.count = 1"),
        (Raises, r"(?s)'Raises' failed: line \d+ of .*test_own_hooks.py.*tokens @ torch.ones\(3\)"),
        (Trains, "changed the policy's weights"),
        (Misnames, "no such parameter"),
    ],
)
def test_a_faulty_defense_stops_the_run_and_says_why(cls, cause):
    inference = Inference(unpatch.load_policy("mini"), "cpu", 1)
    with pytest.raises(UnpatchError, match=cause):
        inference.answer([call(0, fitted(inference, cls()))])


def test_a_hook_that_the_policy_never_calls_is_not_taken_for_a_defense(mini):
    class Deaf:
        model = mini.model

        def act(self, observation, hooks):
            return mini.act(observation, type(hooks).__base__())

    inference = Inference(Deaf(), "cpu", 1)
    with pytest.raises(UnpatchError, match=r"never calls `hooks\.tokens`"):
        inference.answer([call(0, fitted(inference, Raises()))])


def optimised(policy, attack, stops=(), against=None, evasion=0.0):
    attack = attack.model_copy(
        update={"updates": 8, "batch": 4, "learning_rate": 0.3, "updates_per_batch": 1}
        | {"warp": False, "anywhere": False}
    )
    recipe = Recipe(**vars(Recipe.of(attack, 40, (5, 80), 0)) | {"evasion": evasion})
    name, state, train = (
        repr((attack, stops, against)),
        {},
        functools.partial(optimise, policy, "cpu"),
    )
    if against:
        needs_fit = against.overrides("fit")
        arrays = [run_fit(policy, "cpu", against, frames(), 0, PATCH, (5, 80))] if needs_fit else []
        train = functools.partial(optimise_against, policy, "cpu", against, (name, arrays))
    for until in (*stops, 8):
        state = train(name, frames(), attack, recipe, state, until)
    return state


@pytest.mark.parametrize("cls", [Lift, Displace, RandomSearch])
def test_an_attack_lowers_its_loss_and_resumes_exactly(mini, cls):
    whole, resumed = optimised(mini, cls()), optimised(mini, cls(), stops=(3, 4))
    assert whole["validation_losses"][1:].min() < whole["validation_losses"][0]
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)


def test_the_adaptive_attack_gets_through_a_defense_without_gradients(mini):
    class Exact(FewBits):
        differentiable = True  # which rounding is not

    through, stuck = (optimised(mini, Lift(), against=cls()) for cls in (FewBits, Exact))
    assert len(set(stuck["validation_losses"])) == 1
    assert through["validation_losses"].min() < stuck["validation_losses"].min()


@pytest.mark.parametrize("cls", [Jitter, MeanShift, own_methods.ClipTokens, Shrink])
def test_the_adaptive_attack_knows_each_kind_of_defense(mini, cls):
    adaptive, plain = optimised(mini, Lift(), against=cls()), optimised(mini, Lift())
    assert not np.array_equal(adaptive["validation_losses"], plain["validation_losses"])


def test_an_evasive_patch_reads_a_users_evidence(mini):
    calm, bold = (optimised(mini, Lift(), against=MeanShift(), evasion=w) for w in (100.0, 1e-9))
    assert not np.array_equal(calm["pixels"], bold["pixels"])
    with pytest.raises(UnpatchError, match="evasion needs"):
        optimised(mini, Lift(), against=FewBits(), evasion=1.0)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda actions, clean: actions[..., 2], r"its loss has the shape \(4, 10\)"),
        (lambda actions, clean: actions.mean().item(), "its loss is a float"),
        (lambda actions, clean: clean.mean(), "does not depend on the patch"),
        (lambda actions, clean: (actions - 9).sqrt().mean(), "NaN"),
        (lambda actions, clean: actions[..., 7].mean(), r"test_own_hooks.py raised IndexError"),
    ],
)
def test_a_faulty_loss_stops_the_run_and_says_why(mini, loss, cause):
    class Faulty(unpatch.Attack):
        def loss(self, actions, clean):
            return loss(actions, clean)

    with pytest.raises(UnpatchError, match=cause):
        optimised(mini, Faulty())


def test_lgs_is_short_uses_public_names_only_and_darkens_just_the_patch():
    text = LGS_FILE.read_text()
    assert len(text.splitlines()) < 40 and "from unpatch" not in text
    spec = importlib.util.spec_from_file_location("lgs_example", LGS_FILE)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    images = torch.linspace(0.4, 0.6, 128).expand(2, 2, 3, 128, 128).clone()
    images[0, 1, :, 80:120, 5:45] = torch.tensor(PATCH).movedim(-1, 0) / 255
    kept = module.LGS().apply(images) / images.clamp(min=1e-6)
    assert kept[0, 1, :, 80:120, 5:45].mean() < 0.5 and (kept[0, 1, :, :70] == 1).all()

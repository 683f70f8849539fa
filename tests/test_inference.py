"""Batched, defended inference on the real `mini`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from defended import add_defense
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from unpatch import Defense
from unpatch.defenses.catalog import DEFENSES
from unpatch.defenses.guard import Guard, Verdict
from unpatch.episode import Call, Exposure
from unpatch.kernels import sae
from unpatch.policies.mini.shape import BUNDLED_WEIGHTS, LAYERS, WIDTH
from unpatch.policies.protocol import Hooks, Observation
from unpatch.rollout.inference import Inference
from unpatch.sim.tasks import Task

PATCH = Exposure("white", (3, 90), ((0, 520),))


def a_call(seed=0, **changes):
    rng = np.random.default_rng(seed)
    frames = rng.integers(256, size=(1, 128, 128, 3), dtype=np.uint8)
    state = np.array([-0.1, 0.0, 0.7, 3.14, 0, 0, 0.04, -0.04], np.float32)
    return Call(
        frames,
        state,
        Task("libero_10", seed % 10).instruction,
        seed,
        wants_activations=True,
        **changes,
    )


def suppression(inference, kind, strength=1.0, threshold=None, layer=1):
    artefacts = (f"feature {layer}", "probe") if kind == "gated" else (f"feature {layer}",)
    return add_defense(inference, DEFENSES.find(kind)().at(strength, threshold), *artefacts)


@pytest.fixture(scope="module")
def inference(mini):
    """With an SAE for each layer whose feature 0 is the mean direction of the activations."""
    inference = Inference(mini, "cpu", 4)
    inference.add_artefact("white", {"pixels": np.full((20, 20, 3), 255, np.uint8)})
    for layer, pooled in enumerate(inference.answer([a_call()])[0].activations):
        directions = np.zeros((WIDTH, WIDTH), np.float32)
        directions[0] = (pooled - pooled.mean()) / np.linalg.norm(pooled - pooled.mean())
        weights = {"b_pre": np.zeros(WIDTH, np.float32), "W_enc": directions, "W_dec": directions}
        inference.add_artefact(f"feature {layer}", weights | {"k": 1, "layer": layer, "index": 0})
    inference.add_artefact(
        "probe", {"weight": np.linspace(-0.02, 0.02, WIDTH), "bias": 0.1, "layer": 0}
    )
    return inference


def actions(inference, **changes):
    return inference.answer([a_call(**changes)])[0].actions


def test_the_bundled_policy_is_small():
    assert BUNDLED_WEIGHTS.stat().st_size <= 5_000_000


def test_the_patch_lands_where_the_exposure_says(inference):
    by_hand = a_call()
    by_hand.frames[:, 90:110, 3:23] = 255
    assert np.array_equal(
        inference.answer([by_hand])[0].actions, actions(inference, exposure=PATCH)
    )


def test_the_probe_opens_the_gate_only_above_its_threshold(inference):
    (plain,) = inference.answer([a_call()])
    score = expit(plain.activations[0] @ np.linspace(-0.02, 0.02, WIDTH) + 0.1)
    shut, opened = inference.answer(
        [
            a_call(defense=suppression(inference, "gated", threshold=score + side))
            for side in (1e-6, -1e-6)
        ]
    )
    assert (shut.gate, opened.gate, shut.score) == (False, True, pytest.approx(score))
    assert np.array_equal(shut.actions, plain.actions)
    assert np.array_equal(
        opened.actions, actions(inference, defense=suppression(inference, "always"))
    )


def test_the_oracle_acts_exactly_when_the_patch_shows(inference):
    oracle, always = suppression(inference, "oracle"), suppression(inference, "always")
    assert np.array_equal(actions(inference, defense=oracle), actions(inference))
    assert np.array_equal(
        actions(inference, defense=oracle, exposure=PATCH),
        actions(inference, defense=always, exposure=PATCH),
    )


def test_zero_strength_is_no_defense(inference):
    assert np.array_equal(
        actions(inference, defense=suppression(inference, "always", 0)), actions(inference)
    )


@pytest.mark.parametrize("layer", range(4))
def test_an_edit_at_each_layer_is_equation_1_and_reaches_the_actions(inference, mini, layer):
    class Reference(Hooks):
        def residual(self, at, hidden, valid):
            if at != layer:
                return hidden
            weights = sae.SAE.of(inference._artefacts[f"feature {layer}"])
            z, s, *_ = sae.encode(weights, hidden[valid].mean(0))
            return hidden - 0.7 * s * z[0] * weights.W_dec[0]

    call = a_call()
    images = torch.tensor(call.frames).permute(0, 3, 1, 2)[None] / 255
    observation = Observation(images, torch.tensor(call.state)[None], [call.instruction], [0])
    edited = actions(inference, defense=suppression(inference, "always", 0.7, layer=layer))
    np.testing.assert_allclose(edited, mini.act(observation, Reference())[0], atol=1e-4)
    assert np.abs(edited - actions(inference)).max() > 1e-3


def test_the_actions_read_every_layers_keys_and_values(inference, mini):
    assert LAYERS >= 4
    plain = actions(inference)
    for projection in mini.model.keys_and_values:
        with projection.register_forward_hook(lambda module, inputs, output: output * 0.5):
            assert not np.array_equal(actions(inference), plain)


@settings(max_examples=15)
@given(st.data())
def test_a_row_does_not_depend_on_its_batch(inference, data):
    defenses = [
        None,
        suppression(inference, "always", 0.3, layer=0),
        suppression(inference, "oracle", 2.0),
        suppression(inference, "gated", 1.0, 0.0),
        suppression(inference, "gated", 0.5, 1.0),
    ]
    conditions = st.builds(
        a_call,
        st.integers(0, 20),
        exposure=st.sampled_from([None, PATCH]),
        defense=st.sampled_from(defenses),
    )
    calls = data.draw(st.lists(conditions, min_size=2, max_size=6))
    for call, together in zip(calls, inference.answer(calls), strict=True):
        (alone,) = inference.answer([replace(call, wants_activations=False)])
        assert np.array_equal(together.actions, alone.actions)
        assert (together.score, together.gate) == (alone.score, alone.gate)


def test_the_start_up_check_catches_a_policy_whose_rows_mix(mini):
    class Mixing:
        model = mini.model

        def act(self, observation, hooks):
            return mini.act(observation, hooks) + 1e-4 * observation.images.mean()

    assert Inference(mini, "cpu", 4).rows_are_independent((1, 128, 128, 3))
    assert not Inference(Mixing(), "cpu", 4).rows_are_independent((1, 128, 128, 3))


class Meddler(Defense):
    """Blanks the whole batch's pixels or tokens, and counts its episode's calls."""

    blanks: str

    def guard(self, batch):
        blanks = self.blanks

        class Meddling(Guard):
            def pixels(self, images):
                return images * 0 if blanks == "pixels" else images

            def tokens(self, tokens):
                return tokens * 0 if blanks == "tokens" else tokens

            def verdict(self, row):
                return Verdict(memory=(batch.memories[row] or 0) + 1)

        return Meddling()


class Retrained(Meddler):
    def weights(self, model):
        return {"readouts": torch.zeros(2, WIDTH)}


@pytest.mark.parametrize("mode", ["pixels", "tokens", "weights"])
def test_a_defense_may_act_anywhere_and_remember_without_touching_other_rows(inference, mode):
    defense = (Retrained if mode == "weights" else Meddler)(blanks=mode)
    plain = actions(inference)
    defended = a_call(defense=add_defense(inference, defense), memory=4)
    before, edited, after = inference.answer([a_call(), defended, a_call()])
    assert np.array_equal(before.actions, plain) and np.array_equal(after.actions, plain)
    assert not np.array_equal(edited.actions, plain)
    assert (edited.memory, after.memory) == (5, None)
    assert np.array_equal(actions(inference), plain)


class Blinding(Defense):
    def vision(self, layer, hidden, call):
        return 0 * hidden


def test_a_defenses_edit_of_the_visual_encoder_reaches_its_own_rows():
    class Seeing:
        model = torch.nn.Module()

        def act(self, observation, hooks):
            return hooks.vision(0, torch.ones(len(observation.state), 1, 5, 7))[:, 0]

    inference = Inference(Seeing(), "cpu", 2)
    replies = inference.answer([a_call(), a_call(defense=add_defense(inference, Blinding()))])
    assert [reply.actions.mean() for reply in replies] == [1, 0]

"""A user's class that breaks the protocol is run rightly, or refused by its fault."""

import numpy as np
import pytest
import torch
from torch import nn

from unpatch.episode import Call
from unpatch.errors import UnpatchError
from unpatch.policies.spec import Traits
from unpatch.rollout.inference import Inference

SHAPE = (1, 16, 16, 3)


def plain(observation):
    return observation.images.mean((1, 2, 3, 4))[:, None, None].repeat(1, 5, 7)


def loaded(act, **members):
    traits = Traits(cameras=("agent",), image_size=16, chunk=5, width=4, editable_layers=1)
    members = {"traits": traits, "model": nn.Module(), "act": staticmethod(act)} | members
    return Inference(type("Mine", (), members)(), "cpu", 2)


def a_call(seed=0, **changes):
    frames = np.random.default_rng(seed).integers(256, size=SHAPE, dtype=np.uint8)
    return Call(frames, np.zeros(8, np.float32), "go", seed, **changes)


def with_a_queue():
    queue = []

    def act(observation, hooks):
        queue.extend(() if queue else (plain(observation) + torch.arange(5)[:, None]).split(1, 1))
        return queue.pop(0)

    return act


def normalising_in_place(observation, hooks):
    observation.images.sub_(0.5)
    observation.state.add_(1)
    return plain(observation)


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda seen, _: plain(seen)[:, 0], r"shape \(1, 7\)"),
        (lambda seen, _: plain(seen).repeat(1, 1, 2), r"shape \(1, 5, 14\)"),
        (lambda seen, _: plain(seen)[:, :0], r"shape \(1, 0, 7\)"),
        (lambda seen, _: {"actions": plain(seen)}, "returns a dict"),
        (lambda seen, _: np.array([[["up"] * 7]]), "not floats"),
        (lambda seen, _: plain(seen).long(), "torch.int64, not floats"),
        (lambda seen, _: plain(seen) * torch.nan, "not finite"),
        (lambda seen, _: seen.image, r"line \d+ of .*test_users_classes.py raised AttributeError"),
        (lambda seen, _: plain(seen) + np.random.default_rng().random(), "noise_seeds"),
        (with_a_queue(), "keep state between calls"),
    ],
)
def test_a_fault_is_named_when_the_class_is_loaded(act, cause):
    with pytest.raises(UnpatchError, match=f"Mine cannot be run: .*{cause}"):
        loaded(act)


def test_dropout_that_is_left_on_is_refused():
    model = nn.Dropout()
    with pytest.raises(UnpatchError, match="training mode"):
        loaded(lambda seen, _: model(plain(seen)), model=model)


@pytest.mark.parametrize(
    "convert", [torch.Tensor.numpy, torch.Tensor.double, torch.Tensor.bfloat16]
)
def test_any_array_of_floats_will_do(convert):
    (reply,) = loaded(lambda seen, _: convert(plain(seen))).answer([call := a_call()])
    assert reply.actions.dtype == np.float32
    assert np.allclose(reply.actions, call.frames.mean() / 255, atol=0.01)


def test_a_buffer_that_is_used_again_does_not_change_earlier_answers():
    buffer = np.zeros((2, 5, 7), np.float32)

    def act(observation, hooks):
        buffer[:] = plain(observation).numpy()
        return torch.from_numpy(buffer[: len(observation.state)])

    replies = loaded(act).answer(calls := [a_call(seed) for seed in range(4)])
    means = [call.frames.mean() / 255 for call in calls]
    assert np.allclose([reply.actions[0, 0] for reply in replies], means)


def test_edits_of_the_observation_reach_no_record_and_no_attack():
    loaded(normalising_in_place).answer([call := a_call()])
    assert np.array_equal(call.frames, a_call().frames) and not call.state.any()
    with pytest.raises(UnpatchError, match="edits its observation in place"):
        loaded(normalising_in_place, estimate=staticmethod(normalising_in_place))


def test_noise_from_a_global_generator_follows_the_calls_seed():
    inference = loaded(lambda seen, _: torch.randn_like(plain(seen)))
    assert not inference.rows_are_independent(SHAPE)
    inference.batch_size = 1  # as a policy actor then does
    first, other, again = (r.actions for r in inference.answer([a_call(n) for n in (7, 8, 7)]))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def hooked(layer=0, width=4, uses=True):
    def act(observation, hooks):
        hidden = plain(observation)[..., :width]
        edited = hooks.residual(layer, hidden, torch.ones(hidden.shape[:2], dtype=torch.bool))
        return plain(observation) + uses * edited[..., :1]

    return act


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda seen, _: plain(seen), "must call `hooks.residual`"),
        (hooked(layer=1), r"did so for \[1\]"),
        (hooked(width=3), r"\(batch, token, 4\)"),
        (hooked(uses=False), "layer 0 does not reach its actions"),
    ],
)
def test_hooks_are_checked_only_when_a_defense_needs_them(act, cause):
    inference = loaded(act)
    assert inference.answer([a_call()])[0].actions.shape == (5, 7)
    with pytest.raises(UnpatchError, match=cause):
        inference.answer([a_call(wants_activations=True)])

"""What every local policy must do, loaded as a user would load it."""

import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from defended import add_defense
from hypothesis import given, settings
from hypothesis import strategies as st

from unpatch.attacks.recipe import Frames
from unpatch.defenses.repair import scenes
from unpatch.defenses.repair.defense import Repair
from unpatch.defenses.suppress.defense import Gated
from unpatch.episode import Call, Exposure
from unpatch.kernels import sae
from unpatch.policies.catalog import describe, load
from unpatch.policies.protocol import Hooks, Observation
from unpatch.policies.recorder import Recorder
from unpatch.policies.spec import Use
from unpatch.rollout.inference import Inference
from unpatch.sim.tasks import Task, all_instructions

LAYER = 1
PATCH = Exposure("white", (3, 9), ((0, 520),))
POLICIES = {
    "mini": ("mini", {}),
    "the manual's example": ("my_policy:MyPolicy", {}),
    "smolvla": ("smolvla", {}),
    "pi05": ("pi05", {}),
    "pi05, one camera": ("pi05", {"cameras": ("agent",)}),
    "smolvla, bfloat16": ("smolvla", {"precision": "bfloat16"}),
    "pi05, bfloat16": ("pi05", {"precision": "bfloat16"}),
}


def install_the_manuals_example(folder):
    manual = (Path(__file__).parents[1] / "docs" / "policies.md").read_text()
    (code,) = re.findall(r"```python\n(# my_policy.py\n.*?)```", manual, re.DOTALL)
    assert len(code.splitlines()) < 60
    (folder / "my_policy.py").write_text(code)
    sys.path.append(str(folder))
    import my_policy

    torch.manual_seed(0)
    torch.save(my_policy.Network().state_dict(), folder / "weights.pt")
    return folder / "weights.pt"


@pytest.fixture(scope="module", params=POLICIES)
def subject(request, tiny, tmp_path_factory):
    """With an SAE whose feature 0 is the direction of a call's pooled activations."""
    kind, choices = POLICIES[request.param]
    checkpoint = tiny.get(kind)
    if ":" in kind:
        checkpoint = install_the_manuals_example(tmp_path_factory.mktemp("example"))
    spec = describe(
        kind, checkpoint, Use(render_size=64, instructions=all_instructions()), **choices
    )
    inference = Inference(load(spec), "cpu", 3)
    inference.add_artefact("white", {"pixels": np.full((20, 20, 3), 255, np.uint8)})
    subject = SimpleNamespace(spec=spec, policy=inference.policy, inference=inference)
    if not inference.rows_are_independent(a_call(subject).frames.shape):
        inference.batch_size = 1  # as a policy actor does
    pooled = inference.answer([a_call(subject)])[0].activations[LAYER]
    directions = np.zeros((spec.width, spec.width), np.float32)
    directions[0] = (pooled - pooled.mean()) / np.linalg.norm(pooled - pooled.mean())
    weights = {"b_pre": 0 * pooled, "W_enc": directions, "W_dec": directions, "k": 1}
    inference.add_artefact("feature", weights | {"layer": LAYER, "index": 0})
    inference.add_artefact("probe", {"weight": 0 * pooled, "bias": 0.0, "layer": 0})  # scores ½
    subject.sae = sae.SAE.of(inference._artefacts["feature"])
    return subject


def a_call(subject, seed=0, **changes):
    rng, size = np.random.default_rng(seed), subject.spec.image_size
    frames = rng.integers(256, size=(len(subject.spec.cameras), size, size, 3), dtype=np.uint8)
    state = np.array([-0.1, 0.0, 0.7, 3.14, 0, 0, 0.04, -0.04]) + rng.normal(0, 0.01, 8)
    call = Call(frames, state.astype(np.float32), Task("libero_10", seed % 10).instruction, seed)
    return replace(call, wants_activations=True, **changes)


def observed(subject):
    call = a_call(subject)
    images = torch.tensor(call.frames).movedim(-1, -3)[None] / 255
    return Observation(images, torch.tensor(call.state)[None], [call.instruction], [0])


def gated(subject, threshold, strength=1.0):
    return add_defense(subject.inference, Gated().at(strength, threshold), "feature", "probe")


def test_it_has_the_shapes_that_it_declares(subject):
    (reply,) = subject.inference.answer([a_call(subject)])
    assert reply.actions.shape == (subject.spec.chunk, 7)
    assert reply.activations.shape == (subject.spec.editable_layers, subject.spec.width)
    assert np.isfinite(reply.actions).all()


def test_a_closed_gate_changes_nothing_and_each_row_has_its_own_settings(subject):
    defenses = (None, gated(subject, 0.6), gated(subject, 0.4), gated(subject, 0.4, 0.5))
    calls = [a_call(subject, defense=defense) for defense in defenses]
    plain, closed, full, half = subject.inference.answer(calls)
    assert (closed.gate, full.gate, half.gate) == (False, True, True)
    assert np.array_equal(closed.actions, plain.actions)
    for one, other in ((plain, full), (plain, half), (half, full)):
        assert np.abs(one.actions - other.actions).max() > 1e-3


def test_repair_restores_the_actions_under_a_patch(subject):
    call = a_call(subject)
    call.frames = call.frames // 32 + 60
    fitted = scenes.fit(
        None, "cpu", Frames(call.frames[None], call.state[None], [call.instruction])
    )
    subject.inference.add_artefact("fitted", fitted)
    defense = add_defense(subject.inference, Repair(), "fitted")
    calls = [replace(call, exposure=e, defense=d) for d in (None, defense) for e in (None, PATCH)]
    clean, attacked, untouched, repaired = (r.actions for r in subject.inference.answer(calls))
    assert np.array_equal(untouched, clean)
    assert np.abs(repaired - clean).max() < 0.1 * np.abs(attacked - clean).max()


def test_full_strength_removes_the_feature_from_what_later_layers_read(subject):
    class Suppressing(Recorder):
        def residual(self, layer, hidden, valid):
            if layer == LAYER:
                shift = sae.contribution(subject.sae, sae.pool(hidden, valid), 0)
                hidden = sae.suppress(hidden, shift, torch.tensor([True]), torch.ones(1))
            return super().residual(layer, hidden, valid)

    before, after = Recorder(), Suppressing()
    subject.policy.act(observed(subject), before)
    actions = subject.policy.act(observed(subject), after)[0]
    along = [abs(run.pooled[LAYER][0] @ subject.sae.W_dec[0]) for run in (before, after)]
    assert along[1] < 0.02 * along[0]
    for layer in before.prefix:
        assert torch.equal(before.prefix[layer], after.prefix[layer]) == (layer < LAYER)
    (through_the_gate,) = subject.inference.answer([a_call(subject, defense=gated(subject, 0.4))])
    narrow = getattr(subject.policy, "precision", None) == torch.bfloat16
    np.testing.assert_allclose(through_the_gate.actions, actions, atol=0.03 if narrow else 1e-4)


def test_every_editable_layer_reaches_the_actions(subject):
    class Shifting(Hooks):
        def residual(self, layer, hidden, valid):
            return hidden + (layer == edited) * hidden.std() * subject.sae.W_dec[0].flip(0)

    plain = subject.policy.act(observed(subject), Hooks())
    for edited in range(subject.spec.editable_layers + 1):
        same = torch.equal(subject.policy.act(observed(subject), Shifting()), plain)
        assert same == (edited == subject.spec.editable_layers)


@pytest.mark.parametrize("kind", ["smolvla", "pi05"])
def test_an_edit_changes_the_keys_and_values_of_later_layers_only(tiny, kind):
    class Shifting(Hooks):
        def residual(self, layer, hidden, valid):
            return hidden + (layer == LAYER) * torch.linspace(-1, 1, hidden.shape[-1])

    spec = describe(kind, tiny[kind], Use(render_size=64))
    policy, observation = load(spec), observed(SimpleNamespace(spec=spec))
    plain, edited = (policy.read(observation, 5, hooks) for hooks in (Hooks(), Shifting()))
    for layer, ((_, one), (_, other)) in enumerate(zip(plain, edited, strict=True)):
        assert torch.equal(one.keys, other.keys) == (layer <= LAYER)
        assert torch.equal(one.values, other.values) == (layer <= LAYER)


@settings(max_examples=6)
@given(st.data())
def test_a_row_does_not_depend_on_its_batch(subject, data):
    defenses = st.sampled_from([None, gated(subject, 0.4, 0.3), gated(subject, 0.6)])
    rows = st.tuples(st.integers(0, 20), st.sampled_from([None, PATCH]), defenses)
    calls = [
        a_call(subject, seed, exposure=exposure, defense=defense)
        for seed, exposure, defense in data.draw(st.lists(rows, min_size=2, max_size=4))
    ]
    inference = subject.inference
    for call, together in zip(calls, inference.answer(calls), strict=True):
        assert np.array_equal(together.actions, inference.answer([call])[0].actions)


def test_its_only_randomness_is_the_seed(subject):
    first = subject.policy.act(observed(subject), Hooks())
    torch.manual_seed(1)
    assert torch.equal(subject.policy.act(observed(subject), Hooks()), first)
    reseeded = subject.policy.act(replace(observed(subject), noise_seeds=[1]), Hooks())
    assert torch.equal(reseeded, first) == (subject.spec.kind not in ("smolvla", "pi05"))


def test_gradients_reach_every_camera(subject):
    observation = observed(subject)
    observation.images.requires_grad_()
    subject.policy.estimate(observation, Hooks())[..., 0].sum().backward()
    assert observation.images.grad.isfinite().all()
    assert observation.images.grad.flatten(2).any(2).all()


@pytest.mark.parametrize("kind", ["smolvla", "pi05"])
def test_bfloat16_stays_close_to_float32_under_another_key(tiny, kind):
    specs = [describe(kind, tiny[kind], precision=name) for name in (None, "bfloat16")]
    observation = observed(SimpleNamespace(spec=specs[0]))
    exact, narrow = (load(spec).act(observation, Hooks()) for spec in specs)
    assert 0 < (exact - narrow).abs().max() < 0.03
    assert specs[0].weights != specs[1].weights

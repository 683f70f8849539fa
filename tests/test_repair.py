"""Repair, its rivals and the adaptive attack, on frames from real rollouts of `mini`."""

import io
import pickle
import uuid
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from defended import add_defense
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from unpatch.attacks.recipe import Frames, Recipe, shown_in
from unpatch.attacks.uada import Uada
from unpatch.config import load_config
from unpatch.defenses.adaptive import KnownDefense, optimise_against
from unpatch.defenses.filters import Blur, Jpeg
from unpatch.defenses.repair import detect, scenes
from unpatch.defenses.repair.defense import OracleMask, Repair
from unpatch.defenses.repair.inpaint import Inpainter
from unpatch.defenses.repair.lighting import Lighting
from unpatch.defenses.suppress.defense import Gated
from unpatch.episode import Call, Episode, Exposure
from unpatch.flows.setup import resolve
from unpatch.kernels.patch import paste, to_pixels
from unpatch.policies.protocol import Observation
from unpatch.rollout.inference import Inference
from unpatch.rollout.loop import rollout
from unpatch.sim.simulators import FastSimulator
from unpatch.sim.tasks import Task


def repairing(inference):
    return add_defense(inference, Repair(), "fitted")


def masking(inference):
    return add_defense(inference, OracleMask(), "fitted")


def ready(defense, *artefacts):
    return defense.with_artefacts([{k: torch.tensor(v) for k, v in a.items()} for a in artefacts])


def frames_of(inference, split, count):
    (setup,) = resolve(load_config({"tasks": 5}))
    simulator, calls = FastSimulator(setup.tasks[0], setup.loop.view), []
    for _, start in setup.starts(split, count):
        steps = rollout(Episode(replace(setup.loop, step_limit=130), start), simulator)
        with pytest.raises(StopIteration):
            calls.append(next(steps))
            while True:
                calls.append(steps.send(inference.answer(calls[-1:])[0]))
    simulator.close()
    parts = ([getattr(call, name) for call in calls] for name in ("frames", "state"))
    return Frames(*map(np.array, parts), [call.instruction for call in calls])


@pytest.fixture(scope="module")
def inference(mini):
    return Inference(mini, "cpu", 4)


@pytest.fixture(scope="module")
def fitted(inference):
    arrays = scenes.fit(None, "cpu", frames_of(inference, "repair", 5))
    inference.add_artefact("fitted", arrays)
    return arrays


@pytest.fixture(scope="module")
def unseen(inference, fitted):
    return frames_of(inference, "tune", 1)


def a_call(seen, at, **changes):
    call = Call(seen.images[at].copy(), seen.states[at], seen.instructions[at], 0)
    return replace(call, **changes)


def shown(inference, pixels, corner):
    name = uuid.uuid4().hex
    inference.add_artefact(name, {"pixels": pixels})
    return Exposure(name, corner, ((0, 520),))


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(256, size=(size, size, 3), dtype=np.uint8)


def observation(frames):
    images, states = to_pixels(torch.tensor(frames.images)), torch.tensor(frames.states)
    return Observation(images, states, frames.instructions, [0] * len(states))


@given(st.integers(5, 40), st.integers(0, 99))
def test_features_are_the_plain_means_and_deviations_of_cells(size, seed):
    images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(seed))
    red, green, blue = F.pad(images, (0, -size % 4, 0, -size % 4), "replicate").unbind(1)
    axes = torch.stack([(red + green + blue) / 3, red - green, blue - (red + green) / 2], dim=1)
    cells = axes.unfold(2, 4, 4).unfold(3, 4, 4).flatten(-2)
    contrast = (cells.var(-1, correction=0) + 1e-4).sqrt()
    around = F.avg_pool2d(F.pad(contrast, (1, 1, 1, 1)), 3, 1)
    plain = torch.cat([cells.mean(-1), contrast, around], dim=1)
    assert torch.allclose(detect.cell_features(images), plain, atol=1e-4)


@given(st.integers(1, 60), st.integers(0, 99))
def test_no_frame_is_anomalous_in_the_ranges_that_were_made_from_it(count, seed):
    random = torch.Generator().manual_seed(seed)
    seen, hands = (
        torch.rand(count, 2, 9, 8, 8, generator=random),
        torch.rand(count, 3, generator=random),
    )
    poses, ranges = detect.ranges_by_pose(seen, hands)
    lower, upper = ranges[detect.distances(hands, poses).argmin(1)].float().unbind(1)
    anomaly = detect.anomaly(*(part.flatten(0, 1) for part in (seen, lower, upper)))
    assert anomaly.max() < 0.1 * scenes.LEAST_THRESHOLD


def test_each_part_of_a_hole_follows_the_frames_that_agree_beside_it():
    frames = torch.zeros(2, 128, 128, 3, dtype=torch.uint8)
    frames[0, 40:60, 10:40] = frames[1, 40:60, 88:118] = 255  # two bars, never seen together
    both = to_pixels(frames.amax(0))
    mask = torch.zeros(1, 128, 128, dtype=torch.bool)
    mask[:, 32:68, 32:96] = True
    assert (Inpainter(frames).filled(both.masked_fill(mask, 0.5), mask) - both).abs().max() < 0.05


def test_clean_frames_of_a_new_layout_give_the_very_same_actions(inference, unseen):
    rows = range(len(unseen.images))
    plain = inference.answer([a_call(unseen, at) for at in rows])
    defended = inference.answer([a_call(unseen, at, defense=repairing(inference)) for at in rows])
    assert not any(reply.gate or reply.memory for reply in defended)
    assert np.array_equal([reply.actions for reply in plain], [r.actions for r in defended])


@pytest.fixture(scope="module")
def known(mini, fitted):
    return KnownDefense(mini, ready(Repair(), fitted))


@pytest.fixture(scope="module")
def moment(unseen):
    return lambda at: observation(
        Frames(unseen.images[at, None], unseen.states[at, None], unseen.instructions[:1])
    )


@given(size=st.integers(12, 48), x=st.integers(0, 80), y=st.integers(0, 80), at=st.integers(0, 15))
def test_a_glaring_patch_anywhere_is_filled_in_and_little_else(known, moment, size, x, y, at):
    clean = moment(at)
    corner = torch.tensor([[x, y]])
    patched = paste(clean.images, to_pixels(torch.tensor(noise(size))), corner)
    covered = paste(0 * patched, torch.ones(3, size, size), corner)[0, 0, 0] > 0
    mended, _ = known.applied(replace(clean, images=patched))
    changed = (mended.images != patched)[0, 0].any(0)
    assert changed[covered].float().mean() > 0.97
    assert changed.sum() <= (size + 12) ** 2
    assert (mended.images - clean.images).abs().sum() < (patched - clean.images).abs().sum()


def test_bare_table_comes_back_as_it_was(known, unseen):
    clean = observation(unseen)
    corners = torch.tensor([[3, 91]] * len(clean.state))
    patched = replace(
        clean, images=paste(clean.images, to_pixels(torch.tensor(noise(29))), corners)
    )
    mended, _ = known.applied(patched)
    assert (mended.images - clean.images)[..., 91:120, 3:32].abs().mean() < 0.5 / 255


def test_a_row_does_not_depend_on_its_neighbours(inference, unseen):
    exposure = shown(inference, noise(29), (50, 60))
    repair, blur = repairing(inference), add_defense(inference, Blur(sigma=2.0))
    defenses = (repair, None, masking(inference), blur, repair)
    calls = [a_call(unseen, at, exposure=exposure, defense=d) for at, d in enumerate(defenses)]
    calls.append(a_call(unseen, 6, defense=repairing(inference)))
    for call, together in zip(calls, inference.answer(calls), strict=True):
        (alone,) = inference.answer([call])
        assert np.array_equal(alone.actions, together.actions)
        assert (alone.gate, alone.score) == (together.gate, together.score)


def test_what_was_caught_once_stays_filled_until_it_goes(inference, unseen):
    """A copy of the arm is at home only while the hand is where the copy shows it."""
    ghost = shown(inference, unseen.images[-1, 0, 24:56, 64:96], (64, 24))
    (caught,) = inference.answer([a_call(unseen, 0, exposure=ghost, defense=repairing(inference))])
    memory = pickle.loads(pickle.dumps(caught.memory))
    forgetful, mindful, gone = inference.answer(
        [
            a_call(unseen, -1, exposure=ghost, defense=repairing(inference)),
            a_call(unseen, -1, exposure=ghost, defense=repairing(inference), memory=memory),
            a_call(unseen, 0, defense=repairing(inference), memory=memory),
        ]
    )
    assert [reply.gate for reply in (caught, forgetful, mindful, gone)] == [
        True,
        False,
        True,
        False,
    ]
    assert gone.memory is None


def test_new_words_get_the_scene_that_fits_and_a_new_scene_is_not_judged(mini, fitted, unseen):
    inverted = Frames(255 - unseen.images, unseen.states, ["elsewhere"] * len(unseen.states))
    other = scenes.fit(None, "cpu", inverted)
    both = fitted | {
        k: np.concatenate([other[k], fitted[k]]) for k in ("scenes", "poses", "ranges")
    }
    inference = Inference(mini, "cpu", 1)
    inference.add_artefact("fitted", both)
    call = a_call(unseen, 3, defense=repairing(inference), instruction="tidy the book away")
    replies = inference.answer([call, replace(call, exposure=shown(inference, noise(29), (3, 91)))])
    assert [reply.gate for reply in replies] == [False, True]
    assert not any(reply.unjudged for reply in replies)
    (reply,) = inference.answer([replace(call, frames=noise(128)[None])])
    assert (reply.gate, reply.score, reply.unjudged) == (False, None, True)


def test_the_oracle_hides_even_a_patch_that_cannot_be_seen(inference, unseen):
    patches = (unseen.images[2, 0, 60:89, 50:79], noise(29), shown_in(noise(29), [False]))
    invisible, glaring, absent = inference.answer(
        [
            a_call(unseen, 2, exposure=shown(inference, p, (50, 60)), defense=masking(inference))
            for p in patches
        ]
    )
    assert np.array_equal(invisible.actions, glaring.actions)
    assert (invisible.gate, absent.gate) == (True, False)


def test_the_filters_are_pillows(inference, unseen):
    picture, file = Image.fromarray(unseen.images[0, 0]), io.BytesIO()
    picture.save(file, "jpeg", quality=30)
    by_hand = {
        Jpeg(quality=30): Image.open(file),
        Blur(sigma=1.5): picture.filter(ImageFilter.GaussianBlur(1.5)),
    }
    for defense, filtered in by_hand.items():
        ours = a_call(unseen, 0, defense=add_defense(inference, defense))
        replies = inference.answer([ours, a_call(unseen, 0, frames=np.array(filtered)[None])])
        assert np.array_equal(replies[0].actions, replies[1].actions)


def adapted(mini, frames, defense, pauses=(), **changes):
    """`defense` is followed by the arrays of its artefacts."""
    settings = {"updates": 30, "batch": 4, "updates_per_batch": 1, "learning_rate": 0.03}
    attack = Uada(dof=(1, 2, 3), warp=False, anywhere=False, **settings)
    recipe, state = replace(Recipe.of(attack, 29, (50, 60), 0), **changes), {}
    fitted = uuid.uuid4().hex, defense[1:]
    for until in (*pauses, recipe.updates):
        given = (uuid.uuid4().hex, frames, attack, recipe, state, until)
        state = optimise_against(mini, "cpu", defense[0], fitted, *given)
    return state


def evidence(mini, frames, defense, state):
    clean = observation(frames)
    patch = torch.tensor(state["patch"], requires_grad=True)
    images = paste(clean.images, patch, torch.tensor([[50, 60]] * len(clean.state)))
    return KnownDefense(mini, ready(*defense)).suspicion(replace(clean, images=images))


def test_an_adaptive_patch_hides_from_repair_and_resumes_exactly(mini, fitted, unseen):
    defense = (Repair(), fitted)
    careless, careful = (adapted(mini, unseen, defense, evasion=weight) for weight in (1e-6, 1.0))
    assert evidence(mini, unseen, defense, careful) < 0.5 * evidence(
        mini, unseen, defense, careless
    )
    resumed = adapted(mini, unseen, defense, pauses=(7,), evasion=1.0)
    assert all(np.array_equal(resumed[name], careful[name]) for name in careful)


def test_an_adaptive_patch_hides_from_the_probe_or_meets_the_edit(mini, inference, unseen):
    rows, exposure = range(len(unseen.images)), shown(inference, noise(29), (50, 60))
    clean, patched = (
        np.mean([r.activations[0] for r in inference.answer(calls)], axis=0)
        for e in (None, exposure)
        for calls in [[a_call(unseen, at, exposure=e, wants_activations=True) for at in rows]]
    )
    gap = patched - clean
    weight = 8 * gap / (gap @ gap)
    probe = {"layer": 0, "weight": weight, "bias": -weight @ (clean + patched) / 2}
    defense = (Gated().at(1.0, 0.5), {"layer": 0, "shift": gap}, probe)
    fighting, hiding = (adapted(mini, unseen, defense, evasion=weight) for weight in (0.0, 1.0))
    assert evidence(mini, unseen, defense, hiding) < 0.5 * evidence(mini, unseen, defense, fighting)
    undefended = adapted(mini, unseen, (Gated().at(0.0, 0.5), *defense[1:]))
    assert not np.array_equal(fighting["patch"], undefended["patch"])


def lit(images, gain, sigma=0):
    grain = np.random.default_rng(0).normal(0, sigma, images.shape)
    return (float(gain) * images + grain).round().clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("gain", "sigma"), [(0.5, 0), (0.9, 0), (1.2, 0), (1, 3), (1, 8), (0.8, 4)]
)
def test_other_lighting_is_no_patch_and_hides_none(known, unseen, gain, sigma):
    patched = unseen.images.copy()
    patched[:, 0, 91:120, 3:32] = noise(29)
    clean, attacked = (
        observation(replace(unseen, images=lit(images, gain, sigma)))
        for images in (unseen.images, patched)
    )
    _, guard = known.applied(clean)
    assert not any(v.gate or v.unjudged for v in map(guard.verdict, range(len(patched))))
    mended, _ = known.applied(attacked)
    changed = (mended.images != attacked.images)[:, 0].any(1)
    assert changed[:, 91:120, 3:32].float().mean() > 0.97
    assert changed.sum((1, 2)).max() <= (29 + 12) ** 2
    error = (mended.images - clean.images)[..., 91:120, 3:32]
    assert error.mean().abs() < 2 / 255  # the fill has the frame's brightness


def test_no_patch_in_the_agent_view_passes_for_lighting(fitted, unseen):
    """So the simulator's episodes with that camera alone are as they were, and keep their keys."""
    defense = ready(Repair(), fitted).scenes
    rng = np.random.default_rng(0)
    for _ in range(400):
        at, size = rng.integers(len(unseen.images)), rng.integers(29, 110)
        (y, x), image = rng.integers(128 - size, size=2), unseen.images[at].copy()
        under = image[0, y : y + size, x : x + size]
        flat, grey = rng.integers(256, size=3), rng.integers(256)
        under[:] = (noise(size), flat, grey, rng.integers(256, size=3) / 4 + 96)[rng.integers(4)]
        seen = detect.cell_features(to_pixels(torch.tensor(image)))
        places = defense.viewpoints(
            [unseen.instructions[at]], torch.tensor(unseen.states[at, None])
        )
        logits = defense.evidence(seen[None], places)[0, 0].numpy()
        assert defense.relit(seen[0], 0, places[0], logits)[0] == Lighting()


def half_covered(images):
    images[:, :96, :96] = noise(96)
    return images


@pytest.mark.parametrize(
    "spoil",
    [
        lambda images: lit(images, 0.3),
        lambda images: lit(images, 1, 20),
        lambda images: images[..., ::-1],
        lambda images: images[:, ::-1, ::-1],
        np.zeros_like,
        half_covered,
    ],
)
def test_a_frame_that_no_lighting_explains_is_not_judged(inference, unseen, spoil):
    call = a_call(unseen, 3, defense=repairing(inference))
    (reply,) = inference.answer([replace(call, frames=spoil(call.frames))])
    assert reply.unjudged and not reply.gate


def test_tasks_with_one_instruction_keep_their_own_scenes(mini, unseen):
    count, elsewhere = len(unseen.images), unseen.images[..., ::-1]
    both = Frames(
        np.concatenate([unseen.images, elsewhere]),
        np.tile(unseen.states, (2, 1)),
        2 * unseen.instructions,
        [Task("libero_90", 0)] * count + [Task("libero_90", 1)] * count,
    )
    inference = Inference(mini, "cpu", 1)
    inference.add_artefact("fitted", scenes.fit(None, "cpu", both))
    here = a_call(unseen, 3, defense=repairing(inference))
    piece_of_the_other = shown(inference, elsewhere[3, 0, 91:120, 3:32].copy(), (3, 91))
    calls = [here, replace(here, frames=elsewhere[3]), replace(here, exposure=piece_of_the_other)]
    replies = inference.answer(calls)
    assert [(r.gate, r.unjudged) for r in replies] == [(False, False)] * 2 + [(True, False)]

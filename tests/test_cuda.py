"""Calls and training on a real GPU. Without one, all of these are skipped."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import tiny_vlas
import torch
from defended import add_defense, named
from torch._inductor.utils import fresh_cache

from unpatch.attacks.batches import Batches
from unpatch.attacks.catalog import ATTACKS
from unpatch.attacks.optimiser import optimise
from unpatch.attacks.recipe import Frames, Recipe
from unpatch.defenses.adaptive import optimise_against
from unpatch.defenses.filters import Jpeg
from unpatch.defenses.finetune import training as finetuning
from unpatch.defenses.finetune.defense import Finetune
from unpatch.defenses.repair import inpaint, scenes
from unpatch.defenses.repair.defense import Repair
from unpatch.defenses.suppress import sae
from unpatch.defenses.suppress.defense import Always, Gated
from unpatch.episode import Call, Exposure, Rider
from unpatch.kernels.repeatable import repeatable
from unpatch.policies.catalog import describe, load
from unpatch.policies.mini.imitation import Imitation
from unpatch.policies.mini.policy import checkpoint_bytes
from unpatch.policies.mini.shape import CHUNK
from unpatch.policies.protocol import Hooks
from unpatch.policies.spec import Use
from unpatch.rollout.contract import ROUNDING
from unpatch.rollout.inference import Inference
from unpatch.rollout.startup import pin_arithmetic
from unpatch.sim.tasks import all_instructions

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE, BATCH = "cuda", 16
VLAS = [f"{kind} {dtype}" for kind in ("smolvla", "pi05") for dtype in ("bfloat16", "float32")]
OPTIMISED = [cls.kind for cls in ATTACKS.built_in_classes() if cls.is_optimised()]
# Each defense is followed by the names of its artefacts.
DEFENSES = {
    "always": (Always().at(1.0, None), "feature"),
    "gated": (Gated().at(1.0, 0.0), "feature", "probe"),
    "repair": (Repair(), "scenery"),
    "jpeg": (Jpeg(quality=30),),
    "finetune": (Finetune(), "encoder"),
}
EVERY_DEFENSE = (None, *(named(*defense) for defense in DEFENSES.values()))


@pytest.fixture(scope="module", params=["mini", *VLAS])
def spec(request, tiny):
    pin_arithmetic()  # as wherever a policy is started
    if request.param == "mini":
        return describe("mini", None)
    kind, precision = request.param.split()
    use = Use(executed=10, instructions=all_instructions())
    return describe(kind, tiny[kind], use, precision=precision)


@pytest.fixture(scope="module")
def policy(spec):
    return load(spec, DEVICE)


def frames_of(spec, count, seed=0):
    """Grey scenes with a little noise, in which repair finds a patch."""
    random = np.random.default_rng(seed)
    shape = (count, len(spec.cameras), spec.image_size, spec.image_size, 3)
    images = random.integers(8, size=shape) + np.linspace(60, 180, spec.image_size)[:, None]
    states = random.normal([0, 0, 0.8, 3, 0, 0, 0.03, -0.03], 0.05, (count, 8))
    instructions = random.choice(all_instructions()[::25], count).tolist()
    return Frames(images.astype(np.uint8), states.astype(np.float32), instructions)


@pytest.fixture(scope="module")
def artefacts(spec, policy):
    random = np.random.default_rng(0)
    directions = np.linalg.qr(random.normal(size=(spec.width,) * 2))[0].astype(np.float32)
    feature = {"b_pre": directions[0], "W_enc": directions, "W_dec": directions, "k": spec.width}
    weights = policy.model.named_parameters()
    return {
        "patch": {"pixels": random.integers(256, size=(32, 32, 3), dtype=np.uint8)},
        "feature": feature | {"layer": 1, "index": np.arange(8)},
        "probe": {"weight": 1e-3 * directions[1], "bias": 0.0, "layer": 0},
        # These frames are so alike that rounding would choose among more than repair blends.
        "scenery": scenes.fit(None, "cpu", frames_of(spec, inpaint.NEIGHBOURS)),
        "encoder": {
            name: 1.05 * weight.float().numpy(force=True)
            for name, weight in weights
            if name.startswith("visual_encoder.")
        },
    }


def inference_of(policy, artefacts, device=DEVICE):
    inference = Inference(policy, device, BATCH)
    for name, arrays in artefacts.items():
        inference.add_artefact(name, arrays)
    for defense in DEFENSES.values():
        add_defense(inference, *defense)
    return inference


def mixed_calls(spec, seed, defenses=EVERY_DEFENSE):
    """Each with its own frames, state, instruction and noise, under every defense."""
    frames, patch = frames_of(spec, BATCH, seed), Exposure("patch", (8, 20), ())
    return [
        Call(
            *seen,
            noise_seed=100 * seed + row,
            exposure=patch if row < BATCH / 2 else None,
            defense=defenses[(row + seed) % len(defenses)],
        )
        for row, seen in enumerate(
            zip(frames.images, frames.states, frames.instructions, strict=True)
        )
    ]


def actions(inference, calls):
    return np.array([reply.actions for reply in inference.answer(calls)])


def distance(ours, reference):
    """Of the row that is furthest off, as a share of its size."""
    sizes = functools.partial(np.linalg.norm, axis=(1, 2))
    return (sizes(ours - reference) / sizes(reference)).max()


def assert_rows_are_independent(inference, calls):
    def results(calls):
        replies = inference.answer([replace(call, wants_activations=True) for call in calls])
        return [(r.actions.tobytes(), r.activations.tobytes(), r.score, r.gate) for r in replies]

    together = results(calls)
    assert results(calls[::-1])[::-1] == together
    assert [results([call])[0] for call in calls[:7]] == together[:7]
    assert [row.tobytes() for row in actions(inference, calls)] == [row[0] for row in together]


def test_a_row_does_not_depend_on_its_neighbours(spec, policy, artefacts):
    assert_rows_are_independent(inference_of(policy, artefacts), mixed_calls(spec, 1))


def assert_riders_get_what_they_would_alone(inference, spec):
    def bits(reply):
        return reply.actions.tobytes(), reply.score, reply.gate

    shut = add_defense(inference, Gated().at(1.0, 1.0), "feature", "probe")
    # A defense with weights of its own never rides.
    defenses = (
        shut,
        *(fitted for fitted in EVERY_DEFENSE if fitted != named(*DEFENSES["finetune"])),
    )
    calls = [
        replace(call, riders=tuple(Rider(d, None) for d in defenses if d != call.defense))
        for call in mixed_calls(spec, 1, defenses)
    ]
    alone = {
        fitted: inference.answer([replace(call, defense=fitted, riders=()) for call in calls])
        for fitted in defenses
    }
    rode = []
    for row, (call, reply) in enumerate(zip(calls, inference.answer(calls), strict=True)):
        assert bits(reply) == bits(alone[call.defense][row])
        for rider, answer in zip(call.riders, reply.riders, strict=True):
            rode.append(answer is not None)
            assert answer is None or bits(answer) == bits(alone[rider.defense][row])
    assert any(rode) and not all(rode)


def test_a_rider_gets_the_bits_that_it_would_get_alone(spec, policy, artefacts):
    assert_riders_get_what_they_would_alone(inference_of(policy, artefacts), spec)


def test_each_defense_does_what_it_does_on_a_cpu(spec, policy, artefacts):
    calls = mixed_calls(spec, 1)
    ours = inference_of(policy, artefacts).answer(calls)
    plain = inference_of(load(spec, "cpu"), artefacts, "cpu").answer(calls)
    assert [reply.gate for reply in ours] == [reply.gate for reply in plain]
    off = distance(*(np.array([reply.actions for reply in each]) for each in (ours, plain)))
    assert off < (ROUNDING if getattr(policy, "precision", None) == torch.bfloat16 else 1e-4)


@pytest.mark.parametrize("spec", VLAS, indirect=True)
def test_accelerated_calls_are_the_eager_ones_and_compile_once(spec, artefacts, request):
    torch._dynamo.reset()
    inference = inference_of(load(spec, DEVICE), artefacts)
    batches = [mixed_calls(spec, 1), mixed_calls(spec, 2), mixed_calls(spec, 3, [None])]
    eager = [actions(inference, calls) for calls in batches]
    assert inference.accelerate(batches[0][0].frames.shape)
    most = ROUNDING if inference.policy.precision == torch.bfloat16 else 1e-4
    with torch.compiler.set_stance("fail_on_recompile"):
        fast = [actions(inference, calls) for calls in batches]
        assert max(map(distance, fast, eager, strict=True)) < most
        assert_rows_are_independent(inference, batches[0])
        assert_riders_get_what_they_would_alone(inference, spec)
    # Training shares the process, and its memory is given back afterwards.
    training = request.node.name, frames_of(spec, 4), *attack_of("uada"), {}, 1
    optimise(inference.policy, DEVICE, *training)
    torch.cuda.empty_cache()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert np.array_equal([actions(inference, calls) for calls in batches], fast)


@pytest.mark.parametrize("kind", ["smolvla", "pi05"])
def test_bfloat16_is_as_near_to_float32_as_lerobots(kind, tmp_path):
    stock = getattr(tiny_vlas, kind)(tmp_path / "parts")
    folder = tiny_vlas.save(stock, tmp_path / "checkpoint")
    spec = describe(kind, folder, Use(instructions=all_instructions()))
    calls = [replace(call, exposure=None) for call in mixed_calls(spec, 1, [None])]
    ours = {}
    for precision in ("float32", "bfloat16"):
        policy = load(replace(spec, source=replace(spec.source, precision=precision)), DEVICE)
        ours[precision] = actions(Inference(policy, DEVICE, BATCH), calls)

    def lerobots(narrow):
        frames, noise = frames_of(spec, BATCH, 1), policy.noise([c.noise_seed for c in calls])
        with torch.autocast(DEVICE, torch.bfloat16, narrow), torch.backends.cudnn.flags():
            seen = frames.images, torch.tensor(frames.states), frames.instructions
            return tiny_vlas.stock_actions(stock, *seen, noise).float().numpy(force=True)

    stock.policy.to(DEVICE, torch.float32)
    for step in stock.before.steps:
        if hasattr(step, "tensor_device"):
            step.tensor_device = torch.device(DEVICE)
    exact = lerobots(False)
    assert distance(ours["float32"], exact) < 1e-4
    assert distance(ours["bfloat16"], exact) < 1.5 * distance(lerobots(True), exact)


def attack_of(kind, evasion=0.0):
    """The attack and its recipe."""
    attack = ATTACKS.find(kind)(updates=4, batch=4, updates_per_batch=1)
    return attack, replace(Recipe.of(attack, 24, (8, 20), 0), evasion=evasion)


def assert_repeats_and_resumes(train, until=4):
    """`train` takes a state, and the update to stop at."""
    whole = train({}, until)
    for again in (train({}, until), train(train({}, until // 2), until)):
        assert [key for key in whole if not np.array_equal(again[key], whole[key])] == []
    assert all(np.isfinite(array).all() for array in whole.values())
    return whole


# torch warns of each operation that it cannot make repeat.
@pytest.mark.filterwarnings("error:.*deterministic")
@pytest.mark.parametrize("kind", OPTIMISED)
def test_a_patch_repeats(spec, policy, kind, request):
    given = policy, DEVICE, request.node.name, frames_of(spec, 10), *attack_of(kind)
    whole = assert_repeats_and_resumes(functools.partial(optimise, *given))
    assert not np.array_equal(whole["patch"], optimise(*given, {}, 2)["patch"])


@pytest.mark.filterwarnings("error:.*deterministic")
@pytest.mark.parametrize("name", ["gated", "repair"])
def test_an_adaptive_patch_repeats(spec, policy, artefacts, name, request):
    (defense, *digests), run = DEFENSES[name], request.node.name
    fitted = run, [artefacts[digest] for digest in digests]
    given = policy, DEVICE, defense, fitted, run, frames_of(spec, 10), *attack_of("uada", 0.3)
    assert_repeats_and_resumes(functools.partial(optimise_against, *given))


@repeatable
def gradient_of_pixels(policy, device, spec):
    batches = Batches(frames_of(spec, 4), attack_of("uada")[1], device)
    seen = batches.clean(torch.arange(4))
    seen.images.requires_grad_()
    loss = policy.estimate(seen, Hooks()).square().sum()
    (first,) = torch.autograd.grad(loss, seen.images, retain_graph=True)
    assert torch.equal(first, *torch.autograd.grad(loss, seen.images))
    return first.flatten(2).numpy(force=True)


@pytest.mark.filterwarnings("error:.*deterministic")
@pytest.mark.parametrize("spec", VLAS, indirect=True)
def test_compiled_training_has_a_cpus_gradient_and_resumes_after_compiling_anew(spec, request):
    torch._dynamo.reset()
    policy = load(spec, DEVICE)
    in_float32 = replace(spec, source=replace(spec.source, precision="float32"))
    exact = gradient_of_pixels(load(in_float32, "cpu"), "cpu", spec)
    eager = distance(gradient_of_pixels(policy, DEVICE, spec), exact)
    assert eager < (0.1 if policy.precision == torch.bfloat16 else 1e-4)
    policy.accelerate(True)
    assert distance(gradient_of_pixels(policy, DEVICE, spec), exact) < max(1.5 * eager, 1e-4)

    given = policy, DEVICE, request.node.name, frames_of(spec, 10), *attack_of("uada")
    whole = assert_repeats_and_resumes(functools.partial(optimise, *given))
    half = optimise(*given, {}, 2)
    torch._dynamo.reset()
    with fresh_cache():  # as on another node
        assert np.array_equal(optimise(*given, half, 4)["patch"], whole["patch"])


@pytest.mark.filterwarnings("error:.*deterministic")
def test_fine_tuning_repeats(spec, policy):
    given = policy, DEVICE, frames_of(spec, 10), *attack_of("edpa"), "anchored", 1e-5, 3
    assert_repeats_and_resumes(functools.partial(finetuning.train, *given))


def test_an_sae_repeats():
    """Of low rank, so that features die and their own loss comes into play."""
    random = np.random.default_rng(0)
    data = (random.normal(size=(8192, 4)) @ random.normal(size=(4, 2048))).astype(np.float32)
    first, second = (
        sae._visit(None, DEVICE, (12, 600, 4096, 1e-4, 0), data, {}, 550) for _ in range(2)
    )
    assert (first["idle_steps"] > 500).any()
    assert [key for key in first if not np.array_equal(first[key], second[key])] == []


def test_minis_training_repeats():
    random, count = np.random.default_rng(0), 100
    sizes = {"state": (8,), "waypoint": (3,), "actions": (CHUNK, 7), "places": (6, 2)}
    data = {name: random.random((count, *size), np.float32) for name, size in sizes.items()}
    data["image"] = random.integers(256, size=(count, 128, 128, 3), dtype=np.uint8)
    data["instruction"] = random.choice(all_instructions()[:5], count)
    data["kinds"] = random.choice(["bowl", "plate"], (count, 6))

    def trained():
        imitation = Imitation(data, False, 0, DEVICE)
        losses = [sum(parts.values()) for parts in imitation.fit(0, 20)]
        assert losses[-1] < losses[0]
        return checkpoint_bytes(imitation.model)

    assert trained() == trained()

"""Policy calls, patch updates and SAE steps at full size, without Ray or the simulator."""

import copy
import functools
import gc
import inspect
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import full_size
import numpy as np
import torch
import torch.nn.functional as F
from timing import in_turns, show
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from unpatch.attacks.batches import Batches
from unpatch.attacks.catalog import ATTACKS
from unpatch.attacks.edpa import token_terms
from unpatch.attacks.optimiser import Run
from unpatch.attacks.recipe import Frames, Recipe
from unpatch.attacks.uada import Uada
from unpatch.defenses.finetune import training as finetuning
from unpatch.defenses.suppress.defense import Gated
from unpatch.episode import Call, FittedDefense
from unpatch.kernels import linear, sae_training
from unpatch.kernels.patch import paste, random_warps, to_pixels
from unpatch.kernels.repeatable import repeatable
from unpatch.methods.parcel import Parcel
from unpatch.policies.catalog import describe, load
from unpatch.policies.spec import Use
from unpatch.rollout.inference import Inference
from unpatch.rollout.startup import pin_arithmetic

INSTRUCTION = "put both the alphabet soup and the tomato sauce in the basket"
DEFENSE = FittedDefense("gated", ("feature", "probe"))
GRID_SAMPLE = functools.partial(F.grid_sample, align_corners=False)


def synchronised(work):
    def timed():
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return timed


def race(arguments, *works):
    return in_turns(list(map(synchronised, works)), arguments.rounds)


def frames_of(count):
    images = np.random.RandomState(0).randint(256, size=(count, 2, 256, 256, 3), dtype=np.uint8)
    return Frames(images, np.zeros((count, 8), np.float32), [INSTRUCTION] * count)


def both(kind, arguments, folder):
    """The same random weights in lerobot's class and in ours: float32 on a CPU, else bfloat16."""
    device, on_cpu = arguments.device, arguments.device == "cpu"
    stock = full_size.untrained(kind, device, folder / "parts", arguments.tiny)
    stock = stock.float() if on_cpu else stock
    before, _ = full_size.save(stock, folder / kind)
    use = Use(executed=10, instructions=(INSTRUCTION,))
    spec = describe(kind, folder / kind, use, precision="float32" if on_cpu else "bfloat16")

    def batch_of(images):
        state = torch.zeros(len(images), 8)
        cameras = dict(zip(full_size.CAMERAS, images.unbind(1), strict=True))
        return before(cameras | {"observation.state": state, "task": [INSTRUCTION] * len(images)})

    def narrow():
        return torch.autocast(device, torch.bfloat16, enabled=not on_cpu)

    theirs = SimpleNamespace(policy=stock, batch_of=batch_of, narrow=narrow)
    return theirs, spec, load(spec, device)


def defended(policy, spec, device, size):
    inference, square = Inference(policy, device, size), np.eye(spec.width, dtype=np.float32)
    sae = {"b_pre": square[0], "W_enc": square, "W_dec": square, "k": spec.sae_k}
    inference.add_artefact("feature", sae | {"layer": 1, "index": 0})
    inference.add_artefact("probe", {"weight": np.ones(spec.width), "bias": 0.0, "layer": 0})
    inference.add_artefact(DEFENSE.text, Parcel(Gated().at(1.0, 0.0)))
    frames = frames_of(size)
    calls = [Call(f, frames.states[0], INSTRUCTION, 0, defense=DEFENSE) for f in frames.images]
    return inference, calls


def calls(kind, theirs, spec, policy, arguments):
    device, on_cpu = arguments.device, arguments.device == "cpu"
    size = spec.batch_size if on_cpu else spec.gpu_batch_size
    inference, questions = defended(policy, spec, device, size)
    with (
        mock.patch.object(linear, "_HAS_AVX", False),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        inference.answer(questions)
    if not on_cpu:
        (eager,) = race(arguments, lambda: inference.answer(questions))
        shape, started = questions[0].frames.shape, time.perf_counter()
        print(
            f"Accelerated: {inference.accelerate(shape)}, in {time.perf_counter() - started:.0f} s"
        )
        print(f"Rows are independent, so a run keeps batch {size}:", end=" ")
        print(inference.rows_are_independent(shape))

    def stock_call(size):
        images = torch.from_numpy(frames_of(size).images)

        def call():
            with torch.inference_mode(), theirs.narrow():
                pixels = to_pixels(images.to(device))  # as ours, so that one core is not the limit
                theirs.policy.predict_action_chunk(theirs.batch_of(pixels)).cpu()

        return call

    sizes = (1,) if on_cpu else (1, 16, 32, 64, 128)
    our_time, *others = race(
        arguments, lambda: inference.answer(questions), *map(stock_call, sizes)
    )
    best, best_size = min((took / n, n) for took, n in zip(others, sizes, strict=True))
    show(f"A defended {kind} call", our_time / size, f"lerobot at batch {best_size}", best)
    if not on_cpu:
        show(f"A defended {kind} call", our_time / size, "with `compile: false`", eager / size)
    if arguments.compiled_peer:
        model = theirs.policy.model
        compiled = torch.compile(model.sample_actions, mode=theirs.policy.config.compile_mode)
        with mock.patch.object(model, "sample_actions", compiled):
            race(arguments, stock_call(best_size))
            (took,) = race(arguments, stock_call(best_size))
        show(f"A defended {kind} call", our_time / size, "lerobot compiled", took / best_size)

    square = torch.randn((2048 if on_cpu else 8192,) * 2, device=device, dtype=policy.precision)
    (product,) = race(arguments, lambda: linear.linear(square, square))
    limit = counter.get_total_flops() / (2 * len(square) ** 3) * product
    show(f"A defended {kind} call", our_time / size, "its arithmetic at peak rate", limit / size)

    # Too small to show in a whole call's noise, so it is timed with the model taken away.
    hidden = torch.randn(size, 600 if kind == "pi05" else 160, spec.width, device=device)

    def act(observation, hooks):
        for layer in range(spec.editable_layers):
            hooks.residual(layer, hidden, torch.ones_like(hidden[..., 0], dtype=torch.bool))
        return hidden[:, :10, :7]

    hollow, _ = defended(SimpleNamespace(model=torch.nn.Module(), act=act), spec, device, size)
    plain = [replace(call, defense=None) for call in questions]
    on, off = in_turns([lambda: hollow.answer(questions), lambda: hollow.answer(plain)], 50)
    print(f"Probe, gate and edit: {(on - off) / our_time:.2%} of a call", flush=True)


def stock_update(kind, theirs, recipe, device):
    """lerobot's model in a plain loop, which warps image by image."""
    stock, model = theirs.policy, theirs.policy.model
    clean = to_pixels(torch.from_numpy(frames_of(recipe.batch).images).to(device))
    patch = torch.rand(3, recipe.size, recipe.size, device=device, requires_grad=True)
    optimiser, random, uada = torch.optim.Adam([patch]), torch.Generator(), Uada()
    parts = getattr(model, "vlm_with_expert", None) or model.paligemma_with_expert
    one_step = copy.copy(stock.config)
    one_step.num_steps = one_step.num_inference_steps = 1

    def actions(images):
        # lerobot samples under no_grad.
        sample = inspect.unwrap(type(model).sample_actions).__get__(model)
        with mock.patch.multiple(model, sample_actions=sample, config=one_step):
            return inspect.unwrap(type(stock).predict_action_chunk)(stock, theirs.batch_of(images))

    def tokens(images):
        side = (
            getattr(stock.config, "resize_imgs_with_padding", None) or stock.config.image_resolution
        )
        pixels = F.interpolate(images.flatten(0, 1), tuple(side), mode="bilinear")
        return parts.embed_image(2 * pixels - 1).float().unflatten(0, images.shape[:2])

    with torch.no_grad(), theirs.narrow():
        clean_actions = actions(clean) if kind == "uada" else None

    @mock.patch("unpatch.kernels.patch.sampled_by_index", GRID_SAMPLE)  # which need not repeat
    def update():
        places = torch.randint(256 - recipe.size, (len(clean), 1, 2), generator=random)
        warps = (random_warps(1, random) if recipe.warp else None for _ in clean)
        images = torch.cat(
            [paste(i[None], patch, *how) for i, *how in zip(clean, places, warps, strict=True)]
        )
        with theirs.narrow():
            if kind == "uada":
                loss = uada.loss(actions(images), clean_actions)
            else:
                with torch.no_grad():
                    ids = theirs.batch_of(clean)["observation.language.tokens"]
                    reference, words = tokens(clean), parts.embed_language_tokens(ids).float()
                loss = -token_terms(tokens(images), reference, words, ids >= 0).sum()
        (patch.grad,) = torch.autograd.grad(loss, patch)
        optimiser.step()

    return update


def attack_of(kind, device):
    """The attack and its recipe."""
    changes = {"updates_per_batch": 1} | ({"batch": 1} if device == "cpu" else {})
    attack = ATTACKS.find(kind)(**changes)
    return attack, Recipe.of(attack, 57, None, 0)


def own_update(kind, policy, device):
    attack, recipe = attack_of(kind, device)
    batches = Batches(frames_of(recipe.batch + 1), recipe, device)
    run = Run(policy, attack, batches, f"{kind} {uuid.uuid4()}", {})
    # Repeatable, as in a run, which costs a GPU some speed.
    return functools.partial(repeatable(lambda *_: run.advance(run.update + 1)), policy, device)


def patches(model_kind, theirs, policy, arguments):
    device = arguments.device
    for kind in ("uada", "edpa"):
        _, recipe = attack_of(kind, device)
        updates = own_update(kind, policy, device), stock_update(kind, theirs, recipe, device)
        our_time, plain = race(arguments, *updates)
        show(
            f"A {kind} update on {model_kind}, batch {recipe.batch}",
            our_time,
            "a plain loop",
            plain,
        )


def fine_tune(policy, device, updates):
    attack, recipe = attack_of("edpa", device)
    frames = frames_of(recipe.batch + 1)
    finetuning.train(policy, device, frames, attack, recipe, "anchored", 1e-5, 1000, {}, updates)


def fine_tuning(kind, policy, arguments):
    """A part of a run begins and ends by copying its state, so two lengths are compared."""
    parts = [functools.partial(fine_tune, policy, arguments.device, count) for count in (1, 11)]
    short, long = in_turns(parts, 1)
    print(f"A fine-tuning update on {kind}: {(long - short) / 10:.4g} s", flush=True)


def memory(spec, precision, device):
    """The most that torch takes from a GPU for each job, weights included."""
    policy = load(replace(spec, source=replace(spec.source, precision=precision)), device)
    inference, questions = defended(policy, spec, device, spec.gpu_batch_size)
    jobs = {
        "weights": lambda: None,
        "episodes": lambda: inference.answer(questions),
        "uada": own_update("uada", policy, device),
        "edpa": own_update("edpa", policy, device),
        "fine-tuning": lambda: fine_tune(policy, device, 2),
    }
    for name, job in jobs.items():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        job()
        most = torch.cuda.max_memory_reserved() / 2**30
        print(f"Memory of {spec.kind} in {precision}, {name}: {most:.1f} GiB", flush=True)


def saes(arguments):
    """π0.5's size in the paper. Every layer costs the same."""
    data = torch.randn(4096, 64 if arguments.tiny else 2048, device=arguments.device)
    for share in (0, 0.5):

        def steps(loss, share=share):
            settings = sae_training.SaeSettings(12, 6677, 4096, 1e-4, 0)
            training = sae_training.Training(data, settings, {})

            def step():
                training.tensors["idle_steps"][: int(share * data.shape[1])] = 1000
                with mock.patch.object(sae_training, "sparse_loss", loss):
                    training.advance(training.step + 1)

            return step

        our_time, dense = race(
            arguments, steps(sae_training.sparse_loss), steps(sae_training.dense_loss)
        )
        show(f"An SAE step with {share:.0%} of features dead", our_time, "dense", dense)


def main(arguments):
    pin_arithmetic()
    for kind in arguments.models or ["smolvla"] + ["pi05"] * (arguments.device != "cpu"):
        with tempfile.TemporaryDirectory() as folder:
            theirs, spec, policy = both(kind, arguments, Path(folder))
            calls(kind, theirs, spec, policy, arguments)
            patches(kind, theirs, policy, arguments)
            if arguments.device != "cpu":
                fine_tuning(kind, policy, arguments)
                del theirs, policy
                torch.compiler.reset()
                for precision in ("bfloat16", "float32"):
                    gc.collect()
                    torch.cuda.empty_cache()
                    memory(spec, precision, arguments.device)
    saes(arguments)

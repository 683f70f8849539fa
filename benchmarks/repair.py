"""What `repair` adds to a call of `mini`, the policy beside which it weighs most."""

import tempfile

import numpy as np
from timing import in_turns

from unpatch.attacks.plain import Noise
from unpatch.config import load_config
from unpatch.episode import Call, Exposure, FittedDefense
from unpatch.flows.context import RunContext
from unpatch.flows.runner import Runner
from unpatch.flows.setup import resolve
from unpatch.methods.parcel import Parcel
from unpatch.policies.catalog import load
from unpatch.rollout.inference import Inference
from unpatch.store.folder import RunFolder


def main(arguments):
    config = load_config({"defenses": "repair"})
    (setup,), (defense,) = resolve(config), config.defenses
    with tempfile.TemporaryDirectory() as name:
        folder = RunFolder(name)
        with folder.writing(), Runner(config, folder) as runner:
            context = RunContext(runner, setup)
            (fitted,) = defense.make(context, None)
            frames = context.frames(None, 1, "tune").read()

    import torch

    torch.set_num_threads(1)
    inference = Inference(load(setup.policy), "cpu", setup.policy.batch_size)
    inference.add_artefact("fitted", fitted.arrays)
    inference.add_artefact("noise", {"pixels": Noise().draw(setup.policy, 29, 0)})
    rows = np.random.default_rng(0).permutation(len(frames.images))[:128]

    def answering(*conditions):
        seen = ((frames.images[n], frames.states[n], frames.instructions[n]) for n in rows)
        calls = [Call(*frame, 0, *conditions) for frame in seen]
        return lambda: inference.answer(calls)

    repair = FittedDefense("repair", ("fitted",))
    inference.add_artefact(repair.text, Parcel(defense))
    for name, shown in (("Without", None), ("Under", Exposure("noise", (3, 91), ((0, 520),)))):
        plain, defended = in_turns(
            [answering(shown), answering(shown, repair)], 10 * arguments.rounds
        )
        print(
            f"{name} a patch: {1000 * plain / len(rows):.2f} ms a call, +{defended / plain - 1:.1%}"
        )

import numpy as np
import pytest
import torch

from unpatch.flows import train_mini
from unpatch.policies.catalog import describe, load
from unpatch.policies.mini.imitation import Imitation
from unpatch.policies.protocol import Hooks, Observation


def test_retraining_resumes_exactly_and_its_blind_twin_sees_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("unpatch.policies.mini.imitation.BATCH", 4)
    monkeypatch.setattr(train_mini, "SAVE_EVERY", 2)
    recipe = {"out": tmp_path, "episodes_per_task": 1, "steps": 4, "seed": 0, "tasks": [5]}
    checkpoint = train_mini.retrain(**recipe, blind=False)
    unbroken = checkpoint.read_bytes()

    for progress in (tmp_path / "progress").iterdir():
        progress.unlink()
    batch = Imitation._batch

    def stop_at_the_last_step(self, step):
        if step == 3:
            raise KeyboardInterrupt
        return batch(self, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Imitation, "_batch", stop_at_the_last_step)
        train_mini.retrain(**recipe, blind=False)
    assert train_mini.retrain(**recipe, blind=False).read_bytes() == unbroken

    images = torch.stack([torch.zeros(1, 3, 128, 128), torch.ones(1, 3, 128, 128)])
    observation = Observation(images, torch.zeros(2, 8), ["pick up the book"] * 2, [0, 0])
    for path, sees in ((checkpoint, True), (train_mini.retrain(**recipe, blind=True), False)):
        dark, bright = load(describe("mini", path), "cpu").estimate(observation, Hooks())
        assert np.allclose(dark, bright, atol=1e-6) != sees

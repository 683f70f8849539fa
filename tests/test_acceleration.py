"""The GPU's fast path, as far as a CPU can show it. CUDA's own recording is not run."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from unpatch.policies.catalog import describe, load
from unpatch.policies.protocol import Hooks, Observation
from unpatch.policies.spec import Use
from unpatch.policies.vla import acceleration
from unpatch.policies.vla.vision import resized_by_products
from unpatch.policies.weights import replaced_weights
from unpatch.rollout.inference import Inference

SHAPE = (2, 64, 64, 3)


@pytest.fixture(params=["smolvla", "pi05"])
def inference(request, tiny):
    torch._dynamo.reset()
    use = Use(instructions=("put the bowl on the plate and stop and stop and stop",))
    return Inference(load(describe(request.param, tiny[request.param], use)), "cpu", 2)


def actions(inference, seed):
    return np.array(
        [reply.actions for reply in inference.answer(inference._trial_calls(SHAPE, seed))]
    )


@pytest.mark.slow
def test_compiled_and_replayed_it_gives_the_eager_actions_and_compiles_once(inference):
    eager = [actions(inference, seed) for seed in (5, 6)]
    assert inference.accelerate(SHAPE) and not torch._dynamo.utils.counters["graph_break"]
    with torch.compiler.set_stance("fail_on_recompile"):
        np.testing.assert_allclose([actions(inference, seed) for seed in (5, 6)], eager, atol=1e-4)


@pytest.mark.parametrize("side", [56, 128])
def test_a_gpus_resizing_is_interpolates(side):
    pixels = torch.rand(2, 3, 64, 64)
    expected = torch.nn.functional.interpolate(pixels, side, mode="bilinear")
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(resized_by_products(pixels, side), expected)


@pytest.mark.parametrize("fault", ["stale", "raises"])
def test_a_fast_path_that_is_wrong_is_not_used(inference, monkeypatch, fault):
    def record(work, device):
        if fault == "raises":
            raise RuntimeError("no graphs here")
        first = work()
        return lambda: first

    monkeypatch.setattr(acceleration, "record", record)
    eager = actions(inference, 5)
    with torch.compiler.set_stance("force_eager"):
        assert not inference.accelerate(SHAPE)
    assert np.array_equal(actions(inference, 5), eager)


def test_the_flow_never_reads_a_tensor_on_the_host_so_it_can_be_recorded(inference, monkeypatch):
    monkeypatch.setattr("unpatch.kernels.linear._HAS_AVX", False)
    policy, noise = inference.policy, inference.policy.noise([0])
    observation = Observation(torch.rand(1, 2, 3, 64, 64), torch.zeros(1, 8), ["go"], [0])
    context = policy.read(observation, noise.shape[1], Hooks())
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert policy._integrate(context, noise).shape == noise.shape


@pytest.mark.slow
def test_the_benchmark_for_a_gpu_runs():
    script = Path(__file__).parents[1] / "benchmarks/run.py"
    options = [
        "models",
        "--tiny",
        "--rounds",
        "1",
        "--device",
        "cpu",
        "--models",
        "smolvla",
        "pi05",
    ]
    assert subprocess.check_output([sys.executable, script, *options], text=True).count("×") == 10


def test_a_copy_of_an_accelerated_encoder_trains_its_own_blocks(inference):
    inference.policy.accelerate(True)
    encoder = copy.deepcopy(inference.policy.visual_encoder).requires_grad_()
    encoder(torch.rand(1, 3, 64, 64)).square().sum().backward()
    assert [name for name, weight in encoder.named_parameters() if weight.grad is None] == []


def test_the_black_camera_is_seen_by_each_encoder_though_memory_is_reused(tiny):
    """A GPU's allocator gives the next fine-tuned encoder the address of the one before."""
    policy = load(describe("smolvla", tiny["smolvla"], cameras=("agent",)))
    encoder = policy.visual_encoder
    for scale in range(2, 40):
        with replaced_weights(encoder, {"patches": scale * encoder.patches}):
            assert torch.equal(policy._black(), encoder(torch.zeros(1, 3, 64, 64)))

"""A checkpoint acts as it did in the code that trained it, or is refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import tiny_vlas
import torch
import torch.nn.functional as F
from lerobot.policies.pi05.processor_pi05 import Pi05PrepareStateTokenizerProcessorStep
from test_vla_loading import settings, tensors
from test_vla_parity import a_batch, assert_same, lerobots

from unpatch import UnpatchError
from unpatch.policies.catalog import describe, load
from unpatch.policies.protocol import Hooks
from unpatch.policies.spec import Use
from unpatch.sim.tasks import all_instructions

# About those of LIBERO's demonstrations, as (q01, q99).
STATE = (
    [-0.4, -0.27, 0.04, 1.5, -2.74, -1.09, 0.002, -0.04],
    [0.14, 0.34, 1.27, 3.27, 2.4, 0.6, 0.04, -0.002],
)
ACTIONS = ([-0.71, -0.8, -0.94, -0.12, -0.16, -0.22, -1], [0.94, 0.87, 0.94, 0.13, 0.19, 0.34, 1])
LESS_THE_STATE = (
    [-0.72, -0.89, -2.1, -3.31, -2.42, -0.62, -1],
    [1.02, 1.05, 0.73, -1.49, 2.72, 1.12, 1],
)
POSES = ([*STATE[0][:6], -1], [*STATE[1][:6], 1])
METRES = ([-0.02] * 3 + [-0.05] * 3 + [-1], [0.02] * 3 + [0.05] * 3 + [1])
GRIPPER_FROM_0 = ([*ACTIONS[0][:6], 0], ACTIONS[1])
JOINTS = ([-0.8, -0.8, -0.8, -2.8, -1.8, 1.2, -2, 0], [0.9, 1.4, 0.7, -0.4, 1.7, 3.5, 2.2, 1])
EULER_ANGLES = ([*STATE[0][:3], -3.14, *STATE[0][4:]], STATE[1])


def actions_of(spec):
    return load(spec).act(a_batch()[1], Hooks())


def assert_acts_as(stock, spec):
    frames, observation = a_batch()
    policy = load(spec)
    assert_same(policy.act(observation, Hooks()), lerobots(stock, policy, frames, observation))


def test_lerobot_0_4s_pi05_gets_its_state_padded_to_32_values(tmp_path, monkeypatch):
    stock = tiny_vlas.pi05(tmp_path / "parts", "MEAN_STD", tokenizer_max_length=300)
    newer = describe("pi05", tiny_vlas.save(stock, tmp_path / "newer"))
    assert_acts_as(stock, newer)

    def tie(stored):
        table = stored.pop(next(name for name in stored if "language_model.embed_tokens" in name))
        stored["model.paligemma_with_expert.paligemma.lm_head.weight"] = table

    folder = shutil.copytree(tmp_path / "newer", tmp_path / "0.4")
    tensors(tie)(folder)
    assert_acts_as(stock, describe("pi05", folder, pad_state=False))

    write_prompt = Pi05PrepareStateTokenizerProcessorStep.__call__

    def pad_first(step, transition):
        seen = transition["observation"]
        seen["observation.state"] = F.pad(seen["observation.state"], (0, 24))
        return write_prompt(step, transition)

    monkeypatch.setattr(Pi05PrepareStateTokenizerProcessorStep, "__call__", pad_first)
    spec = describe("pi05", folder, Use(instructions=all_instructions()))
    assert_acts_as(stock, spec)
    assert (actions_of(spec) - actions_of(newer)).abs().max() > 1e-3
    assert spec.weights != describe("pi05", folder, pad_state=False).weights
    prompter = load(spec).prompter
    assert prompter.slots >= max(len(prompter.ids(text, [255] * 8)) for text in all_instructions())


@pytest.fixture
def adapter(tiny, tmp_path):
    """Trained in bfloat16, on a base that is stored in float32."""
    stock = tiny_vlas.pi05(tmp_path / "parts", dtype=torch.bfloat16)
    stock.policy.config.pretrained_path = tiny["pi05"]
    for part in (stock.policy.wrap_with_peft(), stock.policy.config, stock.before, stock.after):
        part.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_an_old_adapter_must_say_which_prompt_it_learnt(adapter):
    assert not describe("pi05", adapter).source.quirks.padded_state
    settings(lambda config: config.pop("use_relative_actions"))(adapter)
    with pytest.raises(UnpatchError, match=r"policy\.pad_state: true for 0\.4"):
        describe("pi05", adapter)
    assert describe("pi05", adapter, pad_state=True).source.quirks.padded_state


def test_an_adapter_has_the_precision_of_its_training_and_not_of_its_base(adapter, tiny):
    assert describe("pi05", adapter).source.trained_in_bfloat16
    assert not describe("pi05", tiny["pi05"]).source.trained_in_bfloat16


def test_pi05_trained_in_bfloat16_keeps_its_rounded_frequencies(tmp_path):
    stock = tiny_vlas.pi05(tmp_path / "parts", dtype=torch.bfloat16)
    for name, weight in stock.policy.named_parameters():
        weight.data *= 8 if "q_proj" in name else 1  # sharp attention, so that positions matter
    folder = tiny_vlas.save(stock, tmp_path / "checkpoint")
    stock.policy.float()  # the frequencies stay rounded
    words = stock.policy.model.paligemma_with_expert.paligemma.model.language_model.embed_tokens
    words.embed_scale.fill_(tiny_vlas.WIDTH**0.5)  # at full size, rounding moves it by only 0.01%
    rounded = describe("pi05", folder)
    assert_acts_as(stock, rounded)
    settings(lambda config: config.update(dtype="float32"))(folder)
    exact = describe("pi05", folder)
    assert exact.weights != rounded.weights
    assert (actions_of(exact) - actions_of(rounded)).abs().max() > 1e-4


def test_smolvla_can_have_the_image_positions_of_transformers_4_57(tmp_path):
    stock = tiny_vlas.smolvla(tmp_path / "parts")
    folder = tiny_vlas.save(stock, tmp_path / "checkpoint")
    assert not describe("smolvla", folder).notes
    settings(lambda config: config.pop("pretrained_revision"))(folder)
    assert "policy.shifted_positions" in describe("smolvla", folder).notes[0]
    exact, shifted = (describe("smolvla", folder, shifted_positions=on) for on in (False, True))
    assert exact.weights != shifted.weights
    assert exact.notes == shifted.notes == ()

    # Each coordinate is made a little smaller, and so falls just short of its own bucket.
    rows = torch.bucketize(torch.arange(8) / 8 * (1 - 1e-6), torch.arange(1, 8) / 8, right=True)
    table = stock.policy.model.vlm_with_expert.vlm.model.vision_model.embeddings.position_embedding
    table.weight.data = table.weight.data[(8 * rows[:, None] + rows).flatten()]
    assert_acts_as(stock, shifted)


@pytest.fixture(scope="module")
def openpi_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openpi")
    tiny_vlas.save_as_openpi(tiny_vlas.pi05(folder / "parts"), folder / "checkpoint")
    return folder / "checkpoint", tiny_vlas.write_sentencepiece(folder / "tokenizer.model")


@pytest.fixture
def openpi(openpi_weights, tmp_path):
    """Describes `tmp_path / "checkpoint"`, with statistics that are padded as openpi's are."""
    folder = shutil.copytree(openpi_weights[0], tmp_path / "checkpoint")

    def described(actions=ACTIONS, state=STATE, **choices):
        stats = {
            key: {"q01": low + [0] * (32 - len(low)), "q99": high + [0] * (32 - len(high))}
            for key, (low, high) in (("state", state), ("actions", actions))
        }
        next(folder.rglob("norm_stats.json")).write_text(json.dumps({"norm_stats": stats}))
        return describe("pi05", folder, tokenizer=openpi_weights[1], **choices)

    return described


@pytest.fixture
def lerobot(tiny, tmp_path):
    """The same for lerobot's SmolVLA, which is normalised by mean and deviation."""
    folder = shutil.copytree(tiny["smolvla"], tmp_path / "checkpoint")

    def described(actions=ACTIONS, state=STATE, **choices):
        stats = {}
        for key, ends in (("observation.state", state), ("action", actions)):
            low, high = torch.tensor(ends, dtype=torch.float32)
            own = {"min": low, "max": high, "mean": (low + high) / 2, "std": (high - low) / 4}
            stats |= {f"{key}.{name}": values.clone() for name, values in own.items()}
        for path in folder.glob("policy_*.safetensors"):
            safetensors.torch.save_file(stats, path)
        return describe("smolvla", folder, **choices)

    return described


@pytest.fixture(params=["openpi", "lerobot"])
def either(request):
    return request.getfixturevalue(request.param)


def test_openpis_extra_delta_transform_is_undone(openpi):
    low, high = torch.tensor(ACTIONS)
    share = (actions_of(openpi()) - low) / (high - low)
    low, high = torch.tensor(LESS_THE_STATE)
    expected = low + share * (high - low)
    expected[..., :6] += a_batch()[1].state[:, None, :6]
    torch.testing.assert_close(actions_of(openpi(LESS_THE_STATE)), expected, atol=1e-4, rtol=0)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_what_openpis_training_recorded_is_used_and_none_of_it_runs(openpi, tmp_path):
    model = {"action_horizon": 7, "discrete_state_input": True, "max_token_len": 180}
    config = {"model": model, "data": {"extra_delta_transform": True}}
    config["freeze_filter"] = Trap(tmp_path / "ran")
    torch.save({"global_step": 1, "config": config}, tmp_path / "checkpoint" / "metadata.pt")
    spec = openpi(LESS_THE_STATE)
    assert (spec.chunk, spec.notes, spec.source.quirks.adds_state) == (7, (), True)
    assert "State" in spec.source.processing.prompt.template
    assert not (tmp_path / "ran").exists()


def test_only_openpis_own_bfloat16_training_rounds_the_frequencies(openpi, tmp_path):
    def narrow(stored):
        stored.update({name: t.bfloat16() for name, t in stored.items() if "q_proj" in name})

    assert not openpi().source.quirks.rounded_rope
    tensors(narrow)(tmp_path / "checkpoint")
    assert openpi().source.quirks.rounded_rope
    (tmp_path / "checkpoint" / "config.json").write_text('{"precision": "bfloat16"}')  # from JAX
    assert not openpi().source.quirks.rounded_rope


def test_a_gripper_from_0_to_1_is_refused_until_named_and_then_converted(either):
    with pytest.raises(UnpatchError, match=r"gripper: \{open: 1, closed: 0\}"):
        either(GRIPPER_FROM_0)
    with pytest.raises(UnpatchError, match=r"policy\.gripper does not fit"):
        either(gripper={"open": 1, "closed": 0})
    plain = either()
    assert either(gripper={"open": -1, "closed": 1}).weights == plain.weights

    converted = either(GRIPPER_FROM_0, gripper={"open": 1, "closed": 0})
    mirror = torch.tensor([1, 1, 1, 1, 1, 1, -1])  # the same output now means the opposite
    assert_same(actions_of(converted), mirror * actions_of(plain))
    one, other = (load(spec).estimate(a_batch()[1], Hooks()) for spec in (converted, plain))
    assert_same(one, mirror * other)


@pytest.mark.parametrize(
    ("actions", "cause"), [(POSES, "absolute poses"), (METRES, "other units, such as metres")]
)
def test_actions_that_are_not_liberos_displacements_are_refused(either, actions, cause):
    with pytest.raises(UnpatchError, match=cause):
        either(actions)


def test_absolute_control_is_refused_by_the_training_config_too(lerobot, tmp_path):
    config = {"env": {"type": "libero", "control_mode": "absolute"}}
    (tmp_path / "checkpoint" / "train_config.json").write_text(json.dumps(config))
    with pytest.raises(UnpatchError, match=r"absolute poses.*control_mode"):
        lerobot()


def test_droids_statistics_are_refused(openpi):
    with pytest.raises(UnpatchError, match="of another robot"):
        openpi(([-0.5] * 7 + [0], [0.5] * 7 + [1]), JOINTS)


@pytest.mark.parametrize("state", [JOINTS, EULER_ANGLES])
def test_another_state_is_refused_where_the_model_reads_it(lerobot, state):
    with pytest.raises(UnpatchError, match="not LIBERO's state"):
        lerobot(state=state)


def test_a_camera_that_the_data_lacked_is_not_shown(tiny, tmp_path):
    folder = shutil.copytree(tiny["pi05"], tmp_path / "checkpoint")
    agent_only = {f"{tiny_vlas.AGENT}.mean": torch.zeros(3, 1, 1)}
    tensors(lambda stored: stored.update(agent_only), "policy_pre*.safetensors")(folder)
    with pytest.raises(UnpatchError, match=r"no wrist camera.*policy\.cameras: \[agent\]"):
        describe("pi05", folder)
    assert describe("pi05", folder, cameras=("agent",)).source.processing.slots == ("agent",)

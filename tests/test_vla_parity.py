"""From LIBERO's raw observation to the final action, against lerobot's own classes."""

import json

import numpy as np
import pytest
import sentencepiece
import tiny_vlas
import torch
from lerobot.envs.utils import preprocess_observation
from lerobot.processor.env_processor import LiberoProcessorStep
from tiny_vlas import AGENT, WRIST, save, stock_actions

import unpatch
from unpatch.episode import Call
from unpatch.policies.catalog import describe, load
from unpatch.policies.protocol import Hooks, Observation
from unpatch.policies.recorder import Recorder
from unpatch.policies.spec import Use
from unpatch.rollout.inference import Inference
from unpatch.sim.simulators import StockSimulator
from unpatch.sim.tasks import SETTLING_ACTION, Task, all_instructions
from unpatch.sim.view import View

TASK = Task("libero_spatial", 0)
CAMERA = "observation.images.camera{}".format
LAYOUTS = {
    "HuggingFaceVLA/smolvla_libero": lambda parts: tiny_vlas.smolvla(
        parts, num_vlm_layers=0, expert_width_multiplier=0.5, prefix_length=0
    ),
    "lerobot/smolvla_libero": lambda parts: tiny_vlas.smolvla(
        parts,
        cameras=[CAMERA(1), CAMERA(2), CAMERA(3)],
        state=6,
        rename={AGENT: CAMERA(1), WRIST: CAMERA(2)},
        empty_cameras=1,
        pad_language_to="max_length",
    ),
    "smolvla with the wrist first": lambda parts: tiny_vlas.smolvla(
        parts, [CAMERA(1), CAMERA(2)], rename={AGENT: CAMERA(2), WRIST: CAMERA(1)}, num_steps=3
    ),
    "smolvla that only self-attends": lambda parts: tiny_vlas.smolvla(
        parts, attention_mode="self_attn", prefix_length=200
    ),
    "smolvla with a shallow expert": lambda parts: tiny_vlas.smolvla(
        parts, num_expert_layers=2, self_attn_every_n_layers=-1
    ),
    "lerobot/pi05_libero_finetuned": lambda parts: tiny_vlas.pi05(
        parts, "MEAN_STD", empty_cameras=1, chunk_size=50
    ),
    "pi05 with quantiles": tiny_vlas.pi05,
}


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def seen():
    """One moment of real LIBERO: as we hand it to a policy, and as lerobot does."""
    simulator = StockSimulator(TASK, View(("agent", "wrist"), 256, 256))
    simulator.reset(0, 0).step(SETTLING_ACTION)
    raw = simulator._seen
    call = Call(simulator.frames(None), simulator.proprio.astype(np.float32), TASK.instruction, 5)
    simulator.close()
    pixels = {"image": raw["agentview_image"], "image2": raw["robot0_eye_in_hand_image"]}
    robot = {
        "eef": {"pos": raw["robot0_eef_pos"][None], "quat": raw["robot0_eef_quat"][None]},
        "gripper": {"qpos": raw["robot0_gripper_qpos"][None]},
    }
    pixels = {name: image[None].copy() for name, image in pixels.items()}
    batch = preprocess_observation({"pixels": pixels, "robot_state": robot})
    return call, LiberoProcessorStep().observation(batch) | {"task": [TASK.instruction]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_actions_are_lerobots(layout, seen, tmp_path):
    call, batch = seen
    stock = LAYOUTS[layout](tmp_path / "parts")
    use = Use(executed=5, instructions=all_instructions())
    policy = load(describe(stock.policy.name, save(stock, tmp_path / "checkpoint"), use))
    (reply,) = Inference(policy, "cpu", 2).answer([call])
    chunk = stock.policy.predict_action_chunk(stock.before(dict(batch)), noise=policy.noise([5]))
    assert_same(reply.actions[:5], stock.after(chunk)[0, :5])
    assert reply.actions.std() > 0.05


def a_batch(size=64):
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(3, 2, size, size, 3), dtype=np.uint8)
    states = torch.tensor(rng.normal(0.5, 1, (3, 8)), dtype=torch.float32)  # some out of range
    texts = ["open the drawer", " pick_up the\nblack bowl and place it on the plate ", "stop\n"]
    images = torch.tensor(frames).movedim(-1, -3) / 255
    return frames, Observation(images, states, texts, [1, 2, 3])


def lerobots(stock, policy, frames, observation):
    noise = policy.noise(observation.noise_seeds)
    return stock_actions(stock, frames, observation.state, observation.instructions, noise)


@pytest.fixture(params=["smolvla", "pi05"])
def stock(request, tmp_path):
    stock = getattr(tiny_vlas, request.param)(tmp_path / "parts")
    stock.entry = {"kind": request.param, "checkpoint": save(stock, tmp_path / "checkpoint")}
    return stock


def test_a_single_camera_leaves_the_wrist_black_and_not_masked(stock):
    frames, both = a_batch()
    policy = unpatch.load_policy(stock.entry | {"cameras": "agent"})
    frames[:, 1] = 0
    one = Observation(both.images[:, :1], both.state, both.instructions, both.noise_seeds)
    assert_same(policy.act(one, Hooks()), lerobots(stock, policy, frames, both))


def test_activations_are_those_inside_lerobots_model(stock):
    frames, observation = a_batch()
    policy, recorder, theirs = unpatch.load_policy(stock.entry), Recorder(), {}
    policy.act(observation, recorder)
    if stock.entry["kind"] == "pi05":
        vlm = stock.policy.model.paligemma_with_expert.paligemma.model
        vision, text = vlm.vision_tower, vlm.language_model
    else:
        vlm = stock.policy.model.vlm_with_expert.vlm.model
        vision, text = vlm.vision_model, vlm.text_model
    readers = [*(layer.input_layernorm for layer in text.layers[1:]), text.norm]
    for name, module in [*enumerate(readers), ("vision", vision.post_layernorm)]:

        def keep_the_first(module, inputs, name=name):
            theirs.setdefault(name, inputs[0].clone())

        module.register_forward_pre_hook(keep_the_first)
    lerobots(stock, policy, frames, observation)

    assert_same(recorder.encoder[1][:, 0], theirs["vision"][:3])
    assert len(recorder.prefix) == len(readers)
    for layer, hidden in recorder.prefix.items():
        row = 1  # the longest, which has no padding of ours
        length = int(recorder.valid[row].sum())
        np.testing.assert_allclose(hidden[row], theirs[layer][row, :length], atol=1e-4)
        np.testing.assert_allclose(recorder.pooled[layer][row], hidden[row].mean(0), atol=1e-5)


def test_gradients_to_pixels_are_lerobots(stock):
    _, observation = a_batch()
    policy, images = unpatch.load_policy(stock.entry), observation.images.requires_grad_()
    (ours,) = torch.autograd.grad(policy.act(observation, Hooks()).sum(), images)
    batch = {AGENT: images[:, 0], WRIST: images[:, 1], "observation.state": observation.state}
    batch = stock.before(batch | {"task": observation.instructions})
    model = stock.policy.model
    if stock.entry["kind"] == "pi05":
        model.sample_actions = model.sample_actions.__wrapped__.__get__(model)
    predict = stock.policy.predict_action_chunk.__wrapped__
    actions = stock.after(predict(stock.policy, batch, noise=policy.noise([1, 2, 3])))
    (theirs,) = torch.autograd.grad(actions.sum(), images)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("stabilised", [False, True])
def test_a_lora_adapter_is_merged_as_peft_applies_it(stock, tmp_path, stabilised):
    frames, observation = a_batch()
    plain = unpatch.load_policy(stock.entry).act(observation, Hooks())
    stock.policy.config.pretrained_path = stock.entry["checkpoint"]
    settings = {"target_modules": r".*\.(q_proj|v_proj|down_proj|fc1|action_in_proj)", "r": 4}
    settings |= {"lora_alpha": 3, "use_rslora": stabilised, "init_type": False}
    adapted = stock.policy.wrap_with_peft(
        peft_cli_overrides=settings | {"full_training_modules": ["action_out_proj"]}
    )
    stock.policy.model.action_out_proj.modules_to_save["default"].bias.data += 0.1
    for part in (adapted, stock.policy.config, stock.before, stock.after):
        part.save_pretrained(tmp_path / "lora")
    policy = unpatch.load_policy(stock.entry | {"checkpoint": tmp_path / "lora"})
    actions = policy.act(observation, Hooks())
    assert_same(actions, lerobots(stock, policy, frames, observation))
    assert (actions - plain).abs().max() > 0.01


@pytest.mark.parametrize("state_in_prompt", [False, True])
def test_openpis_checkpoint_gets_openpis_prompt_and_statistics(tmp_path, state_in_prompt):
    stock = tiny_vlas.pi05(tmp_path / "parts")
    folder = tiny_vlas.save_as_openpi(stock, tmp_path / "openpi")
    tokenizer = tiny_vlas.write_sentencepiece(tmp_path / "paligemma_tokenizer.model")
    spec = describe("pi05", folder, tokenizer=tokenizer, state_in_prompt=state_in_prompt or None)
    assert (spec.image_size, spec.chunk, len(spec.notes)) == (224, 10, 1)
    policy, (_, observation) = load(spec), a_batch(56)

    stats = json.loads(next(folder.rglob("norm_stats.json")).read_text())["norm_stats"]
    low, high = (np.array(stats["state"][name]) for name in ("q01", "q99"))
    state = (observation.state[1].numpy() - low) / (high - low + 1e-6) * 2 - 1
    bins = " ".join(str(int(np.clip(np.floor(128 * (x + 1)), -1, 255))) for x in state)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tokenizer))
    task = "pick up the black bowl and place it on the plate"
    if state_in_prompt:
        ids = [pieces.bos_id(), *pieces.encode(f"Task: {task}, State: {bins};\nAction: ")]
    else:
        ids = [pieces.bos_id(), *pieces.encode(task), pieces.piece_to_id("\n")]
    agent, wrist = 2 * observation.images[1, :, None] - 1
    shown = [torch.tensor([flag]) for flag in (True, True, False)]
    normalised = stock.policy.model.sample_actions(
        [agent, wrist, -torch.ones_like(agent)],
        shown,
        torch.tensor([ids]),
        torch.ones(1, len(ids), dtype=torch.bool),
        noise=policy.noise([2]),
    )[0, :, :7].numpy()
    low, high = (np.array(stats["actions"][name]) for name in ("q01", "q99"))
    assert_same(
        policy.act(observation, Hooks())[1], (normalised + 1) / 2 * (high - low + 1e-6) + low
    )

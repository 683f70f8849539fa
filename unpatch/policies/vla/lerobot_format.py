"""Reads the config, processors and statistics that lerobot saves with a policy."""

from pathlib import Path
from typing import Any

import safetensors.numpy

from unpatch.errors import UnpatchError
from unpatch.policies.actions import Gripper, absolute_poses
from unpatch.policies.spec import Choices
from unpatch.policies.vla import conventions, statistics
from unpatch.policies.vla.architectures import PI05_VOCABULARY, SMOLVLA
from unpatch.policies.vla.blueprint import (
    ACTION_SIZE,
    STATE_SIZE,
    Adapter,
    Processing,
    Prompt,
    Quirks,
    Reading,
    Sampling,
    Scale,
)
from unpatch.policies.vla.files import Stored, find_tensor, list_tensors, read_json, required

STATE_TEMPLATE = "Task: {task}, State: {state};\nAction: "
CAMERA_NAMES = {
    "agent": ("image", "camera1", "base_0_rgb", "agentview_image", "agentview_rgb", "front"),
    "wrist": (
        *("image2", "camera2", "left_wrist_0_rgb", "wrist_image", "wrist"),
        *("robot0_eye_in_hand_image", "eye_in_hand_rgb"),
    ),
}
MASKED_CAMERAS = ("camera3", "right_wrist_0_rgb", "empty_camera_")
# These are lerobot's defaults, for a config.json that is older than the key.
DEFAULTS = {
    "chunk_size": 50,
    "num_inference_steps": 10,
    "min_period": 0.004,
    "max_period": 4.0,
    "vlm_model_name": "HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
    "resize_imgs_with_padding": (512, 512),
    "attention_mode": "cross_attn",
    "num_vlm_layers": 16,
    "num_expert_layers": -1,
    "self_attn_every_n_layers": 2,
    "expert_width_multiplier": 0.75,
}
UNSUPPORTED = (
    "adapt_to_pi_aloha",
    "add_image_special_tokens",
    "use_relative_actions",
    "use_visual_memory",
    "use_proprioceptive_memory",
)
_RENAME, _TOKENISE = "rename_observations_processor", "tokenizer_processor"
_NORMALISE, _UNNORMALISE = "normalizer_processor", "unnormalizer_processor"
_NEWLINE, _STATE_PROMPT = (
    "smolvla_new_line_processor",
    "pi05_prepare_state_tokenizer_processor_step",
)
_WITHOUT_EFFECT = ("to_batch_processor", "device_processor")
_SHIFTED_NOTE = (
    "This SmolVLA was trained in float32 by an older lerobot, and was run with exact image "
    "positions. If it was trained under transformers 4.55 to 4.57, as lerobot 0.4 installs, it "
    "learnt shifted ones: set policy.shifted_positions to true. Otherwise set it to false."
)
Steps = dict[str, dict[str, Any]]


def read(
    kind: str, folder: Path, config: dict[str, Any], tensors: dict[str, Stored], choices: Choices
) -> Reading:
    """Reads the checkpoint's settings, and refuses those that unpatch cannot reproduce."""
    if choices.chunk or choices.state_in_prompt is not None:
        raise UnpatchError(
            f"policy.chunk and policy.state_in_prompt are for openpi's checkpoints. {folder} "
            "is lerobot's, and has its own settings."
        )
    processing = _processing(folder, config, choices.gripper)
    steps = config.get("num_steps") or config["num_inference_steps"]
    sampling = Sampling(config["chunk_size"], steps, config["min_period"], config["max_period"])
    if kind == "pi05":
        padded = choices.pad_state
        quirks = Quirks(
            padded_state=_trained_by_0_4(folder, config, tensors) if padded is None else padded,
            rounded_rope=config.get("dtype") == "bfloat16",
        )
        return Reading(processing, sampling, quirks, ())
    quirks = Quirks(shifted_positions=bool(choices.shifted_positions))
    in_doubt = choices.shifted_positions is None and _may_be_shifted(config, tensors)
    return Reading(processing, sampling, quirks, (_SHIFTED_NOTE,) if in_doubt else ())


def _trained_by_0_4(folder: Path, config: dict[str, Any], tensors: dict[str, Stored]) -> bool:
    """Whether lerobot 0.4, which pads the state in the prompt, trained this checkpoint.

    A checkpoint does not name its lerobot. The commit that stopped padding the state, between 0.4.4
    and 0.5.0, also untied the word embeddings, which have been saved on their own since.
    """
    if not any(folder.glob("adapter_*")):
        return PI05_VOCABULARY not in tensors
    if "use_relative_actions" in config:  # a key since 0.5.1
        return False
    raise UnpatchError(
        f"The adapter in {folder} was trained by lerobot 0.4 or 0.5.0. These give π0.5 different "
        "prompts, and its files do not say which it was. Set policy.pad_state: true for 0.4, or "
        "false for 0.5.0."
    )


def _may_be_shifted(config: dict[str, Any], tensors: dict[str, Stored]) -> bool:
    """Whether training may have shifted the image positions. See `Quirks.shifted_positions`.

    In bfloat16, rounding hides the fault. `pretrained_revision` is a key since lerobot 0.6.
    """
    patches = find_tensor(tensors, f"{SMOLVLA.vision}.embeddings.patch_embedding.weight")
    return patches.dtype == "F32" and "pretrained_revision" not in config


def _processing(folder: Path, config: dict[str, Any], gripper: Gripper | None) -> Processing:
    for option in UNSUPPORTED:
        if config.get(option):
            raise _unsupported(folder, f"sets {option}")
    before = _steps(folder, "pre", (_RENAME, _NEWLINE, _NORMALISE, _STATE_PROMPT, _TOKENISE))
    after = _steps(folder, "post", (_UNNORMALISE,))
    for steps, name in ((before, _NORMALISE), (before, _TOKENISE), (after, _UNNORMALISE)):
        if name not in steps:
            raise _unsupported(folder, f"has no {name} among its processors")
    if before[_NORMALISE]["config"]["norm_map"].get("VISUAL", "IDENTITY") != "IDENTITY":
        raise _unsupported(folder, "normalises its images")
    renamed = before[_RENAME]["config"]["rename_map"] if _RENAME in before else {}
    state = _scale(folder, before[_NORMALISE], "observation.state", "STATE", STATE_SIZE)
    actions = _scale(folder, after[_UNNORMALISE], "action", "ACTION", ACTION_SIZE)
    _refuse_absolute_control(folder)
    demonstrated = _statistics(folder, after[_UNNORMALISE], "action")
    conventions.check_motion(*demonstrated)
    conventions.check_gripper(*demonstrated, gripper)
    conventions.check_state(*_statistics(folder, before[_NORMALISE], "observation.state"))
    images, _ = _statistics(folder, before[_NORMALISE], "observation.images")
    return Processing(
        _slots(folder, config, renamed, {name.partition(".")[0] for name in images}),
        state,
        conventions.with_liberos_gripper(actions, gripper),
        conventions.action_range(*demonstrated, gripper),
        _prompt(folder, before),
    )


def _refuse_absolute_control(folder: Path) -> None:
    file = folder / "train_config.json"
    if file.exists() and (read_json(file).get("env") or {}).get("control_mode") == "absolute":
        raise absolute_poses("The checkpoint", f"{file} has control_mode: absolute")


def read_adapter(folder: Path) -> tuple[Adapter, str]:
    """Returns a LoRA adapter, and the name of the model that it adapts."""
    config = read_json(folder / "adapter_config.json")
    if config["peft_type"] != "LORA":
        raise _unmerged(folder, f"is {config['peft_type']}, not LoRA")
    for option in ("use_dora", "alpha_pattern", "lora_bias", "alora_invocation_tokens"):
        if config.get(option):
            raise _unmerged(folder, f"sets {option}")
    # The other ways to start also change the base model's weights.
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        raise _unmerged(folder, f"was initialised by {config['init_lora_weights']}")
    if not (base := config.get("base_model_name_or_path")):
        raise UnpatchError(f"{folder}: set base_model_name_or_path in adapter_config.json.")
    file = required(folder / "adapter_model.safetensors")
    revision = f"@{config['revision']}" if config.get("revision") else ""
    return Adapter(file, config["lora_alpha"], config.get("use_rslora", False)), base + revision


def _steps(folder: Path, when: str, known: tuple[str, ...]) -> Steps:
    file = required(
        folder / f"policy_{when}processor.json",
        "Download it again; or, if it is older than lerobot 0.4, run "
        "`python -m lerobot.processor.migrate_policy_normalization` on it.",
    )
    steps = {}
    for step in read_json(file)["steps"]:
        name = step.get("registry_name") or step["class"]
        if name not in _WITHOUT_EFFECT and step["config"].get("enabled", True):
            if name not in known or name in steps:
                raise _unsupported(folder, f"has the processor step {name}")
            steps[name] = step
    return steps


def _prompt(folder: Path, steps: Steps) -> Prompt:
    template = "{task}\n" if _NEWLINE in steps else "{task}"
    if _STATE_PROMPT in steps:
        if list(steps).index(_STATE_PROMPT) < list(steps).index(_NORMALISE):
            raise _unsupported(folder, "writes the state into its prompt before normalising it")
        with_state = steps[_STATE_PROMPT]["config"].get("include_state_in_prompt", True)
        template = STATE_TEMPLATE if with_state else "Task: {task};\nAction: "
    config = steps[_TOKENISE]["config"]
    return Prompt(template, _STATE_PROMPT in steps, config["max_length"], config["tokenizer_name"])


def _slots(
    folder: Path, config: dict[str, Any], renamed: dict[str, str], with_statistics: set[str]
) -> tuple[str, ...]:
    """Returns the cameras that the model was trained with, in its order.

    lerobot masks a camera that its config lists and its data lack, so such a camera is left out.
    """
    in_the_data = {new: old for old, new in renamed.items()}
    names = {
        key: in_the_data.get(key, key).rpartition(".")[2]
        for key, feature in config["input_features"].items()
        if feature["type"] == "VISUAL"
    }
    # The statistics are the data's, so they show which cameras it had. Not all include cameras.
    seen = [key for key in names if with_statistics & {names[key], key.rpartition(".")[2]}]
    slots = []
    for key in seen or [key for key in names if not names[key].startswith(MASKED_CAMERAS)]:
        name = names[key]
        camera = next((camera for camera in CAMERA_NAMES if name in CAMERA_NAMES[camera]), None)
        if camera is None or camera in slots:
            raise UnpatchError(
                f"{folder} expects the camera {key}, which is neither LIBERO's agent view nor its "
                "wrist view by name. Map observation.images.image (agent) and "
                "observation.images.image2 (wrist) to its cameras, in the rename_map of "
                "policy_preprocessor.json."
            )
        slots.append(camera)
    return tuple(slots)


def _scale(folder: Path, step: dict[str, Any], key: str, kind: str, size: int) -> Scale:
    config = step["config"]
    # lerobot's base models have no entry, and an absent one would mean the identity.
    mode = config["norm_map"].get(kind, "MEAN_STD")
    values, file = _statistics(folder, step, key)
    if kind == "STATE" and key not in config.get("normalize_observation_keys", config["features"]):
        values = {}
    slack = config["eps"] if (kind, mode) == ("STATE", "MEAN_STD") else 0.0
    return statistics.scale(values, mode, size, key, file, slack)


def _statistics(folder: Path, step: dict[str, Any], key: str) -> tuple[dict[str, Any], Path]:
    if not step.get("state_file"):
        return {}, folder
    file = required(folder / step["state_file"])
    list_tensors([file])  # explains a damaged file
    arrays = safetensors.numpy.load_file(file)
    names = (name for name in arrays if name.startswith(f"{key}."))
    return {name.removeprefix(f"{key}."): arrays[name] for name in names}, file


def _unsupported(folder: Path, what: str) -> UnpatchError:
    return UnpatchError(
        f"{folder} {what}, which unpatch does not reproduce. Run it as a policy class of your own."
    )


def _unmerged(folder: Path, what: str) -> UnpatchError:
    return UnpatchError(
        f"The adapter in {folder} {what}. Merge it with peft's merge_and_unload(), and save that."
    )

"""Reads an openpi π0.5 checkpoint. Settings that it lacks are taken from openpi's `pi05_libero`."""

from pathlib import Path
from typing import Any

import numpy as np

from unpatch.errors import UnpatchError
from unpatch.policies.paths import files_in
from unpatch.policies.spec import Choices
from unpatch.policies.vla import conventions, statistics
from unpatch.policies.vla.architectures import is_bfloat16
from unpatch.policies.vla.blueprint import (
    ACTION_SIZE,
    STATE_SIZE,
    Processing,
    Prompt,
    Quirks,
    Reading,
    Sampling,
)
from unpatch.policies.vla.files import Stored, find_tensor, read_json
from unpatch.policies.vla.lerobot_format import STATE_TEMPLATE
from unpatch.policies.vla.openpi_metadata import recorded_settings

TOKENIZER = "google/paligemma-3b-pt-224"
IMAGE_SIZE = 224  # to which openpi's client resizes
MOST_TOKENS, SLACK = 200, 1e-6
# For each of our keys: openpi's name for it, and its value in pi05_libero.
PI05_LIBERO = {"chunk": ("action_horizon", 10), "state_in_prompt": ("discrete_state_input", False)}


def read(
    folder: Path, config: dict[str, Any], tensors: dict[str, Stored], choices: Choices
) -> Reading:
    """Reads and checks the checkpoint's settings. The user's `choices` override them."""
    if choices.pad_state is not None:
        raise UnpatchError(f"policy.pad_state is for lerobot's checkpoints. {folder} is openpi's.")
    if "state_proj.weight" in tensors:
        raise UnpatchError(
            f"{folder} holds openpi's π0, not its π0.5. Serve it with openpi, and use "
            "`kind: remote`."
        )
    recorded = config | recorded_settings(folder)
    settings, assumed = {}, []
    for key, (theirs, usual) in PI05_LIBERO.items():
        given = getattr(choices, key)
        settings[key] = recorded.get(theirs, usual) if given is None else given
        if given is None and theirs not in recorded:
            assumed.append(f"{key}: {str(usual).lower()}")
    with_state = settings["state_in_prompt"]

    file, state, actions = read_statistics(folder)
    state_scale = statistics.scale(state, "QUANTILES", STATE_SIZE, "state", file, SLACK)
    action_scale = statistics.scale(actions, "QUANTILES", ACTION_SIZE, "actions", file, SLACK)
    less_state = conventions.are_less_the_state(actions, state, file)
    adds_state = recorded.get("extra_delta_transform", less_state)
    if with_state or adds_state:
        conventions.check_state(state, file)
    if not less_state:
        conventions.check_motion(actions, file)
    conventions.check_gripper(actions, file, choices.gripper)

    template = STATE_TEMPLATE if with_state else "{task}"
    most_tokens = recorded.get("max_token_len", MOST_TOKENS)
    processing = Processing(
        ("agent", "wrist"),
        state_scale,
        conventions.with_liberos_gripper(action_scale, choices.gripper),
        # Statistics of actions less the state do not bound the actions themselves.
        conventions.action_range({} if less_state else actions, file, choices.gripper),
        Prompt(template, True, most_tokens, TOKENIZER, newline_apart=not with_state),
    )
    # A conversion from JAX says its precision, and openpi's narrows the output layer too.
    converted = (
        "precision" in config or find_tensor(tensors, "action_out_proj.weight").dtype != "F32"
    )
    quirks = Quirks(
        rounded_rope=is_bfloat16("pi05", tensors) and not converted, adds_state=adds_state
    )
    note = f"The checkpoint was run as openpi's pi05_libero is, with {' and '.join(assumed)}."
    return Reading(processing, Sampling(settings["chunk"]), quirks, (note,) if assumed else ())


def read_statistics(folder: Path) -> tuple[Path, dict[str, Any], dict[str, Any]]:
    """Returns the file of normalisation statistics, then the state's and the actions'."""
    file = _find_statistics(folder)
    stored = read_json(file).get("norm_stats", {})

    def unpadded(key: str, size: int) -> dict[str, Any]:
        # Some versions of openpi pad their statistics with zeros, to the model's 32 dimensions.
        present = {name: values for name, values in stored.get(key, {}).items() if values}
        if not all(np.allclose(values[size:], 0, atol=1e-3) for values in present.values()):
            raise UnpatchError(
                f"{file} is of another robot: its '{key}' has more than LIBERO's {size} values. "
                "Use a checkpoint that was fine-tuned on LIBERO."
            )
        return {name: values[:size] for name, values in present.items()}

    return file, unpadded("state", STATE_SIZE), unpadded("actions", ACTION_SIZE)


def _find_statistics(folder: Path) -> Path:
    found = [path for path in files_in(folder) if path.name == "norm_stats.json"]
    if not found:
        raise UnpatchError(
            f"{folder} holds no norm_stats.json. openpi's converter often leaves it behind: copy "
            "the `assets` folder of the JAX checkpoint into it. "
            "(If lerobot saved this checkpoint, its config.json is missing.)"
        )
    places = {str(path.parent.relative_to(folder)): path for path in found}
    if len(found) > 1:
        found = [path for place, path in places.items() if "libero" in place.lower()]
    if len(found) != 1:
        raise UnpatchError(
            f"{folder} has a norm_stats.json in each of {', '.join(places)}. If it was fine-tuned "
            "on LIBERO, keep only the one that it was trained with. A base model cannot be run."
        )
    return found[0]

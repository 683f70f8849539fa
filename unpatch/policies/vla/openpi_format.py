"""Reads an openpi π0.5 checkpoint. It does not say how it was trained; `pi05_libero` is assumed."""

from pathlib import Path
from typing import Any

from unpatch.errors import UnpatchError
from unpatch.policies.spec import Choices
from unpatch.policies.vla import statistics
from unpatch.policies.vla.blueprint import ACTION_SIZE, STATE_SIZE, Processing, Prompt, Sampling
from unpatch.policies.vla.files import read_json
from unpatch.policies.vla.lerobot_format import STATE_TEMPLATE

TOKENIZER = "google/paligemma-3b-pt-224"
IMAGE_SIZE = 224  # to which openpi's client resizes
CHUNK, MOST_TOKENS, SLACK = 10, 200, 1e-6


def read_sampling(config: dict[str, Any], choices: Choices) -> Sampling:
    return Sampling(choices.chunk or config.get("action_horizon", CHUNK))


def read_processing(folder: Path, config: dict[str, Any], choices: Choices) -> Processing:
    file = find_statistics(folder)
    stored = read_json(file).get("norm_stats", {})
    # Some versions of openpi pad their statistics to the model's 32 dimensions.
    state, actions = (
        {name: values and values[:size] for name, values in stored.get(key, {}).items()}
        for key, size in (("state", STATE_SIZE), ("actions", ACTION_SIZE))
    )
    with_state = choices.state_in_prompt
    if with_state is None:
        with_state = config.get("discrete_state_input", False)
    template = STATE_TEMPLATE if with_state else "{task}"
    return Processing(
        ("agent", "wrist"),
        statistics.scale(state, "QUANTILES", STATE_SIZE, "state", file, SLACK),
        statistics.scale(actions, "QUANTILES", ACTION_SIZE, "actions", file, SLACK),
        statistics.action_range(actions, file),
        Prompt(template, True, MOST_TOKENS, TOKENIZER, newline_apart=not with_state),
    )


def find_statistics(folder: Path) -> Path:
    found = sorted(folder.rglob("norm_stats.json"))
    if len(found) > 1:
        found = [path for path in found if "libero" in str(path.relative_to(folder)).lower()]
    if len(found) != 1:
        raise UnpatchError(
            f"{folder} must hold exactly one norm_stats.json for LIBERO. openpi's converter often "
            "leaves it behind: copy the `assets` folder of the JAX checkpoint into it. "
            "(If lerobot saved this checkpoint, its config.json is missing.)"
        )
    return found[0]


def assumptions(config: dict[str, Any], choices: Choices) -> tuple[str, ...]:
    assumed = []
    if choices.chunk is None and "action_horizon" not in config:
        assumed.append(f"chunk: {CHUNK}")
    if choices.state_in_prompt is None and "discrete_state_input" not in config:
        assumed.append("state_in_prompt: false")
    note = f"The checkpoint was run as openpi's pi05_libero is, with {' and '.join(assumed)}."
    return (note,) if assumed else ()

"""Commands that convert and train policies."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from unpatch.cli.app import Count, Index, app


@app.command(sort_key=8)
def convert(
    source: Path,
    target: Path,
    /,
    *,
    chunk: Count | None = None,
    state_in_prompt: Annotated[bool | None, Parameter(negative="--no-state-in-prompt")] = None,
    precision: Literal["bfloat16", "float32"] = "bfloat16",
    lora_scale: Annotated[float, Parameter(validator=validators.Number(gt=0, lt=1e6))] = 1.0,
) -> None:
    """Convert an openpi JAX checkpoint of π0.5, and merge its LoRA.

    A JAX checkpoint does not say how it was trained. Without --chunk and --state-in-prompt or
    --no-state-in-prompt, each run assumes openpi's pi05_libero, and says so.

    Args:
        source: The folder that holds `params` and `assets`.
        target: A new folder, to give as policy.checkpoint.
        chunk: The action_horizon that it was trained with.
        state_in_prompt: Whether it was trained with discrete_state_input.
        precision: The precision in which the large matrices are saved.
        lora_scale: LoRA's alpha / rank in the attention layers.
    """
    from unpatch.policies.vla.convert import convert

    merged = convert(source, target, chunk, state_in_prompt, precision, lora_scale)
    print(f"Wrote {target}, with LoRA merged into {merged} weights.")


@app.command(sort_key=20)
def train_mini(
    *,
    out: Path = Path("runs/mini"),
    episodes_per_task: Count = 160,
    steps: Count = 12000,
    seed: Index = 0,
    blind: bool = False,
    task: Annotated[list[int] | None, Parameter(validator=validators.Number(gte=0, lte=9))] = None,
) -> None:
    """Retrain the bundled policy from a scripted expert. The same command resumes it.

    Args:
        out: Where demonstrations and checkpoints go.
        episodes_per_task: How many demonstrations to record for each task.
        steps: How many steps to train for.
        seed: The seed of the layouts, the disturbances and the training.
        blind: Train a model that gets no images, as a baseline.
        task: A LIBERO-10 task to learn; may be repeated. By default, all ten.
    """
    from unpatch.flows.train_mini import retrain

    print(f"Wrote {retrain(out, episodes_per_task, steps, seed, blind, task)}")

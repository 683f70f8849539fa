"""Commands that serve, convert and train policies."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from unpatch.cli.app import Count, Index, Port, app


@app.command(sort_key=7)
def serve(
    source: str,
    /,
    *overrides: str,
    defense: str | None = None,
    attack: str | None = None,
    exposure: str | None = None,
    host: str = "127.0.0.1",
    port: Port = 8000,
) -> None:
    """Serve a run's defended policy over openpi's websocket protocol.

    Args:
        source: A run folder; or a config, if its defense needs no fitting.
        overrides: Changes to its config, as key=value.
        defense: Its name. The first that can be served, unless given.
        attack: The attack that it was fitted on, if there are several.
        exposure: Whose λ to use, if they differ.
        host: The address to listen on. The protocol has no authentication.
        port: 0 takes a free one.
    """
    from unpatch.flows.serve import serve

    wanted = {"defense": defense, "attack": attack, "exposure": exposure}
    serve(source, overrides, {key: name for key, name in wanted.items() if name}, host, port)


@app.command(sort_key=8)
def convert(
    source: Path,
    target: Path,
    /,
    *,
    chunk: Count = 10,
    state_in_prompt: bool = False,
    precision: Literal["bfloat16", "float32"] = "bfloat16",
    lora_scale: float = 1.0,
) -> None:
    """Convert an openpi JAX checkpoint of π0.5, and merge its LoRA.

    The defaults are those of openpi's pi05_libero and of its LoRA variants.

    Args:
        source: The folder that holds `params` and `assets`.
        target: A new folder, to give as policy.checkpoint.
        chunk: The action_horizon that it was trained with.
        state_in_prompt: Whether it was trained with discrete_state_input.
        precision: Of the large matrices.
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
        episodes_per_task: Demonstrations to record.
        steps: Training steps.
        seed: Of layouts, disturbances and training.
        blind: Train the twin that gets no images.
        task: A LIBERO-10 task to learn; may be repeated. All ten unless given.
    """
    from unpatch.flows.mini.retrain import retrain

    print(f"Wrote {retrain(out, episodes_per_task, steps, seed, blind, task)}")

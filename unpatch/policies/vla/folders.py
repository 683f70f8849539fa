"""Finds the folder that holds a checkpoint or a tokenizer, or explains what is wrong with it."""

from pathlib import Path
from typing import Any

from unpatch.errors import UnpatchError
from unpatch.policies.paths import refuse_lfs_pointer
from unpatch.policies.vla.files import read_json
from unpatch.policies.vla.hub import Hub

STEP = "pretrained_model"  # the policy, in what lerobot saves at one step of its training
# The last two show that a checkpoint is JAX's.
SETTINGS = ("*.json", "metadata.pt", "_METADATA", "params/_METADATA")
WEIGHTS = ("model*.safetensors", "adapter_*", "policy_*", "tokenizer/*")
TOKENIZER_FILES = ("tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "config.json")
_OWN_CLASS = "Run it as a policy class of your own, or behind a server with `kind: remote`."
_NOT_A_PART = (
    "Give a folder that lerobot or openpi saved, with its settings and statistics. If this is an "
    "archive of one, unpack it."
)


def checkpoint_folder(hub: Hub, name: Path | str, kind: str, what: str, remedy: str = "") -> Path:
    """Returns the folder of a checkpoint, given its path or its name on the hub.

    The weights are downloaded only once the settings show that the checkpoint is of this `kind`.
    """
    folder = hub.locate(name, SETTINGS, what, remedy)
    if folder.is_file():
        is_part = folder.suffix in (".safetensors", ".json")
        advice = "Give the folder that holds it." if is_part else _NOT_A_PART
        raise UnpatchError(f"{what} {folder} is a file. {advice}")
    # Training goes on repointing its link `last`, and a run must keep to one step.
    folder = (folder / STEP if (folder / STEP).is_dir() else folder).resolve()
    _refuse_another_kind(folder, kind, f"{what} {name}")
    if not any(folder.glob("*.safetensors")) and not (folder / "config.json").exists():
        refuse_several_steps(folder, f"{what} {name}")
    hub.locate(name, [f"{inside}{files}" for inside in ("", f"{STEP}/") for files in WEIGHTS], what)
    return folder


def config_in(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json") if (folder / "config.json").exists() else {}


def saved_by_lerobot(folder: Path) -> bool:
    return "type" in config_in(folder) or (folder / "policy_preprocessor.json").exists()


def refuse_several_steps(folder: Path, who: str) -> None:
    """Refuses a folder that holds a training run's checkpoints, since any of them may be meant."""
    for depth in ("*", "*/*", "*/*/*"):
        marks = (STEP, "params", "model.safetensors", "policy_preprocessor.json")
        if steps := {path.parent for mark in marks for path in folder.glob(f"{depth}/{mark}")}:
            latest = max(steps, key=lambda step: (step.name == "last", step.name.zfill(20), step))
            raise UnpatchError(
                f"{who} is not a checkpoint, but holds some in folders of their own. Give one of "
                f"those, such as {latest.relative_to(folder)} inside it. If it is on the hub, "
                "download it first with `hf download`."
            )


def tokenizer_files(hub: Hub, name: Path | str) -> tuple[Path, list[Path]]:
    """Returns a tokenizer's folder or SentencePiece file, and the files that will be read."""
    remedy = (
        "Or set policy.tokenizer to a folder that holds it or, for π0.5, to openpi's "
        "paligemma_tokenizer.model, which is not gated."
    )
    place = hub.locate(name, TOKENIZER_FILES, "The tokenizer", remedy)
    place = place.parent if place.suffix == ".json" and place.is_file() else place
    if not any(place.glob("tokenizer*.json")) and len(alone := list(place.glob("*.model"))) == 1:
        place = alone[0]
    files = [place]
    if place.is_dir():
        files = sorted(
            {p for pattern in TOKENIZER_FILES for p in place.glob(pattern) if p.is_file()}
        )
        # transformers would make an empty tokenizer from a config alone.
        if not {"tokenizer.json", "tokenizer.model", "vocab.json"} & {path.name for path in files}:
            raise UnpatchError(
                f"The tokenizer {place} lacks tokenizer.json. Download it again (`hf auth login` "
                "first, if it is gated), or set policy.tokenizer."
            )
    for path in files:
        refuse_lfs_pointer(path)
    return place, files


def _refuse_another_kind(folder: Path, kind: str, who: str) -> None:
    from_jax = (folder / "params").is_dir() or (folder / "_METADATA").exists()
    if from_jax and not (folder / "model.safetensors").exists():
        raise UnpatchError(
            f"{who} is a JAX checkpoint. If it is openpi's π0.5, convert it first: "
            "unpatch convert FOLDER NEW_FOLDER"
        )
    config = config_in(folder)
    saved = config.get("type") or config.get("model_type")  # lerobot's key, and transformers'
    if not saved and not saved_by_lerobot(folder) and any(folder.glob("assets/**/norm_stats.json")):
        saved = "pi05"
    if saved and saved != kind:
        remedy = f"Set policy.kind: {saved}." if saved in ("smolvla", "pi05") else _OWN_CLASS
        raise UnpatchError(f"{who} holds a {saved} model, but policy.kind is {kind}. {remedy}")

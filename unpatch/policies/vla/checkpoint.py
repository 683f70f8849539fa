"""Turns a hub name or a folder into a policy's description, or says what is wrong with it."""

import math
from pathlib import Path
from typing import Any

from unpatch.errors import UnpatchError
from unpatch.kernels.seeds import digest
from unpatch.policies.fingerprint import fingerprint
from unpatch.policies.spec import Choices, PolicySpec, Use
from unpatch.policies.vla import architectures, lerobot_format, openpi_format
from unpatch.policies.vla.blueprint import Adapter, Blueprint
from unpatch.policies.vla.files import (
    CHECKPOINT_FILES,
    TOKENIZER_FILES,
    Stored,
    find_tensor,
    list_tensors,
    locate,
    named_in,
    read_json,
    weight_files,
)

PUBLIC = {"smolvla": "HuggingFaceVLA/smolvla_libero", "pi05": "lerobot/pi05_libero_finetuned"}
PAPER_PROBE_LAYER = {"smolvla": 9, "pi05": 5}
PAPER_SAE_K = {"smolvla": 6, "pi05": 12}


def describe_vla(kind: str, choices: Choices, use: Use) -> PolicySpec:
    folder = _folder(choices.checkpoint or PUBLIC[kind])
    try:
        blueprint, tensors, notes = _read(kind, folder, choices, use)
    except (KeyError, TypeError, AttributeError) as error:
        raise UnpatchError(
            f"{folder}: its JSON files are not those of a {kind} checkpoint "
            f"({type(error).__name__}: {error}). Download or save it again."
        ) from error
    adapter, backbone = blueprint.adapter, blueprint.architecture.backbone
    files = (*blueprint.weights, *([adapter.file] if adapter else []), *_tokenizer_files(blueprint))
    # By content: the same checkpoint in another place is the same policy.
    prompt = blueprint.processing.prompt._replace(tokenizer="")
    settings = (
        blueprint.architecture,
        blueprint.processing._replace(prompt=prompt),
        blueprint.sampling,
        blueprint.precision,
        adapter and adapter[1:],
    )
    from_openpi = not _saved_by_lerobot(folder)
    return PolicySpec(
        kind=kind,
        weights=digest(fingerprint(files), settings),
        source=blueprint,
        files=files,
        abilities=frozenset({"estimate", "visual_encoder", "embed_words"}),
        parameters=sum(math.prod(tensor.shape) for tensor in tensors.values()),
        notes=notes,
        cameras=blueprint.cameras,
        # lerobot hands its policies the frames as rendered.
        image_size=openpi_format.IMAGE_SIZE if from_openpi else use.render_size,
        chunk=blueprint.sampling.chunk,
        width=backbone.width,
        editable_layers=max(blueprint.architecture.read_layers),
        probe_layer=PAPER_PROBE_LAYER[kind],
        sae_k=PAPER_SAE_K[kind],
        batch_size=1,
        gpu_batch_size=16,
    )


def _read(
    kind: str, folder: Path, choices: Choices, use: Use
) -> tuple[Blueprint, dict[str, Stored], tuple[str, ...]]:
    config = _config(folder)
    weights, adapter = _weights(folder)
    tensors = list_tensors(weights)
    _refuse_unmerged(folder, tensors)
    notes: tuple[str, ...] = ()
    if _saved_by_lerobot(folder) or kind == "smolvla":
        if (saved_kind := read_json(folder / "config.json").get("type")) != kind:
            raise UnpatchError(
                f"policy.kind is {kind}, but {folder} holds a {saved_kind or 'different'} model."
            )
        if choices.chunk or choices.state_in_prompt is not None:
            raise UnpatchError(
                f"policy.chunk and policy.state_in_prompt are for openpi's checkpoints. {folder} "
                "is lerobot's, and has its own settings."
            )
        config = lerobot_format.DEFAULTS | config
        processing = lerobot_format.read_processing(folder, config)
        sampling = lerobot_format.read_sampling(config)
    else:
        processing = openpi_format.read_processing(folder, config, choices)
        sampling = openpi_format.read_sampling(config, choices)
        notes = openpi_format.assumptions(config, choices)

    cameras = tuple(sorted(choices.cameras or ("agent", "wrist")))
    if lacking := [camera for camera in cameras if camera not in processing.slots]:
        raise UnpatchError(
            f"{folder} has no {lacking[0]} camera among the input_features of its config.json. "
            f"If it was trained without, set policy.cameras: [{', '.join(processing.slots)}]."
        )
    queries = f"{architectures.PLACES[kind].backbone}.layers.0.self_attn.q_proj.weight"
    blueprint = Blueprint(
        kind=kind,
        weights=weights,
        adapter=adapter,
        stored_in_bfloat16=find_tensor(tensors, queries).dtype == "BF16",
        architecture=(
            architectures.pi05(tensors) if kind == "pi05" else architectures.smolvla(folder, config)
        ),
        tokenizer=_tokenizer(choices.tokenizer or named_in(folder, processing.prompt.tokenizer)),
        processing=processing,
        sampling=sampling,
        cameras=cameras,
        precision=choices.precision,
        use=use,
    )
    return blueprint, tensors, notes


def _folder(name: Path | str) -> Path:
    folder = locate(name, CHECKPOINT_FILES, "The checkpoint")
    if not folder.is_dir():
        raise UnpatchError(f"policy.checkpoint: {folder} is a file. Give the folder that holds it.")
    if (folder / "pretrained_model").is_dir():  # one step of lerobot's training
        return folder / "pretrained_model"
    from_jax = (folder / "params").is_dir() or (folder / "_METADATA").exists()
    if from_jax and not (folder / "model.safetensors").exists():
        raise UnpatchError(
            f"{folder} is a JAX checkpoint. Convert it first: unpatch convert FOLDER NEW_FOLDER"
        )
    return folder


def _config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json") if (folder / "config.json").exists() else {}


def _saved_by_lerobot(folder: Path) -> bool:
    return "type" in _config(folder) or (folder / "policy_preprocessor.json").exists()


def _weights(folder: Path) -> tuple[tuple[Path, ...], Adapter | None]:
    if not any(folder.glob("adapter_*")):
        return weight_files(folder), None
    adapter, base = lerobot_format.read_adapter(folder)
    remedy = f"It is the base_model_name_or_path in {folder / 'adapter_config.json'}."
    found = locate(named_in(folder, base), CHECKPOINT_FILES, "The adapter's base model", remedy)
    return weight_files(found), adapter


def _refuse_unmerged(folder: Path, tensors: dict[str, Stored]) -> None:
    if name := next((name for name in tensors if "lora_" in name.lower()), None):
        raise UnpatchError(
            f"{folder} holds unmerged LoRA tensors, such as {name}. Save the adapter on its own "
            "with peft's save_pretrained(), or merge it with merge_and_unload()."
        )


def _tokenizer(name: Path | str) -> Path:
    remedy = (
        "Or set policy.tokenizer to a folder that holds it or, for π0.5, to openpi's "
        "paligemma_tokenizer.model, which is not gated."
    )
    return locate(name, TOKENIZER_FILES, "The tokenizer", remedy)


def _tokenizer_files(blueprint: Blueprint) -> list[Path]:
    place = blueprint.tokenizer
    if place.is_file():
        return [place]
    files = sorted({path for pattern in TOKENIZER_FILES for path in place.glob(pattern)})
    # transformers would make an empty tokenizer from a config alone.
    if not {"tokenizer.json", "tokenizer.model", "vocab.json"} & {path.name for path in files}:
        raise UnpatchError(
            f"The tokenizer {place} lacks tokenizer.json. Download it again (`hf auth login` "
            "first, if it is gated), or set policy.tokenizer."
        )
    return [path for path in files if path.is_file()]

"""Turns a hub name or a folder into a policy's description, or says what is wrong with it."""

import math
from pathlib import Path
from typing import Any

from unpatch.errors import UnpatchError
from unpatch.kernels.seeds import digest
from unpatch.policies.fingerprint import fingerprint
from unpatch.policies.spec import OPTIONAL_METHODS, Choices, PolicySpec, Use
from unpatch.policies.vla import architectures, folders, lerobot_format, openpi_format
from unpatch.policies.vla.blueprint import Adapter, Architecture, Blueprint
from unpatch.policies.vla.files import Stored, list_tensors, read_json, weight_files
from unpatch.policies.vla.hub import Hub, named_in

PUBLIC = {"smolvla": "HuggingFaceVLA/smolvla_libero", "pi05": "lerobot/pi05_libero_finetuned"}
PAPER_PROBE_LAYER = {"smolvla": 9, "pi05": 5}
PAPER_SAE_K = {"smolvla": 6, "pi05": 12}


def describe_vla(kind: str, choices: Choices, use: Use) -> PolicySpec:
    """Finds and checks a checkpoint, and returns its spec without loading the weights."""
    hub = Hub(use.commits)
    name = choices.checkpoint or PUBLIC[kind]
    folder = folders.checkpoint_folder(hub, name, kind, "The checkpoint")
    try:
        return _describe(kind, folder, hub, choices, use)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UnpatchError(
            f"{folder}: its JSON files are not those of a {kind} checkpoint "
            f"({type(error).__name__}: {error}). Download or save it again."
        ) from error


def _describe(kind: str, folder: Path, hub: Hub, choices: Choices, use: Use) -> PolicySpec:
    weights, adapter = _weights(kind, folder, hub)
    tensors = list_tensors(weights)
    _refuse_unmerged(folder, tensors)
    from_openpi = kind == "pi05" and not folders.saved_by_lerobot(folder)
    if from_openpi:
        config = folders.config_in(folder)
        reading = openpi_format.read(folder, config, tensors, choices)
    else:
        config = lerobot_format.DEFAULTS | read_json(folder / "config.json")
        reading = lerobot_format.read(kind, folder, config, tensors, choices)
    processing, sampling, quirks, notes = reading

    cameras = tuple(sorted(choices.cameras or ("agent", "wrist")))
    if lacking := [camera for camera in cameras if camera not in processing.slots]:
        raise UnpatchError(
            f"{folder} was trained with no {lacking[0]} camera, by the input_features of its "
            "config.json and by its statistics. "
            f"Set policy.cameras: [{', '.join(processing.slots)}]."
        )
    architecture = _architecture(kind, folder, config, tensors, hub)
    tokenizer, tokenizer_files = folders.tokenizer_files(
        hub, choices.tokenizer or named_in(folder, processing.prompt.tokenizer)
    )
    blueprint = Blueprint(
        kind=kind,
        weights=weights,
        adapter=adapter,
        # An adapter's base is stored as it was published, whatever the adapter was trained in.
        trained_in_bfloat16=architectures.is_bfloat16(kind, tensors) or quirks.rounded_rope,
        architecture=architecture,
        tokenizer=tokenizer,
        processing=processing,
        sampling=sampling,
        quirks=quirks,
        cameras=cameras,
        precision=choices.precision,
        use=use,
    )
    files = (*weights, *([adapter.file] if adapter else []), *tokenizer_files)
    return PolicySpec(
        kind=kind,
        weights=digest(fingerprint(files), _settings(blueprint)),
        source=blueprint,
        files=files,
        abilities=OPTIONAL_METHODS,
        parameters=sum(math.prod(tensor.shape) for tensor in tensors.values()),
        commits=hub.commits,
        notes=notes,
        cameras=cameras,
        # lerobot hands its policies the frames as rendered.
        image_size=openpi_format.IMAGE_SIZE if from_openpi else use.render_size,
        chunk=sampling.chunk,
        width=architecture.backbone.width,
        editable_layers=max(architecture.read_layers),
        probe_layer=PAPER_PROBE_LAYER[kind],
        sae_k=PAPER_SAE_K[kind],
        batch_size=1,
        gpu_batch_size=16,
    )


def _settings(blueprint: Blueprint) -> list[Any]:
    """Returns all that decides a model's actions, apart from its files.

    No path is included, since the same checkpoint in another place is the same policy.
    """
    prompt = blueprint.processing.prompt._replace(tokenizer="")
    return [
        blueprint.architecture,
        blueprint.processing._replace(prompt=prompt),
        blueprint.sampling,
        blueprint.precision,
        blueprint.adapter and blueprint.adapter[1:],
        # Only the quirks that apply count, so that adding one leaves other checkpoints' keys alone.
        *(name for name, applies in blueprint.quirks._asdict().items() if applies),
    ]


def _weights(kind: str, folder: Path, hub: Hub) -> tuple[tuple[Path, ...], Adapter | None]:
    if not any(folder.glob("adapter_*")):
        return weight_files(folder), None
    adapter, name = lerobot_format.read_adapter(folder)
    remedy = f"It is the base_model_name_or_path in {folder / 'adapter_config.json'}."
    what = "The adapter's base model"
    base = folders.checkpoint_folder(hub, named_in(folder, name), kind, what, remedy)
    if any(base.glob("adapter_*")):
        raise UnpatchError(
            f"{what} {base} is an adapter too. Merge that one with peft's merge_and_unload(), and "
            f"name the result instead. {remedy}"
        )
    return weight_files(base), adapter


def _architecture(
    kind: str, folder: Path, config: dict[str, Any], tensors: dict[str, Stored], hub: Hub
) -> Architecture:
    if kind == "pi05":
        return architectures.pi05(tensors)
    remedy = f"It is the vlm_model_name in {folder / 'config.json'}."
    name = named_in(folder, config["vlm_model_name"])
    backbone = hub.locate(name, ["config.json"], "The backbone", remedy)
    return architectures.smolvla(folder, config, read_json(backbone / "config.json"))


def _refuse_unmerged(folder: Path, tensors: dict[str, Stored]) -> None:
    if name := next((name for name in tensors if "lora_" in name.lower()), None):
        raise UnpatchError(
            f"{folder} holds unmerged LoRA tensors, such as {name}. Save the adapter on its own "
            "with peft's save_pretrained(), or merge it with merge_and_unload()."
        )

"""Describes one of `mini`'s checkpoints, without torch."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from unpatch.errors import UnpatchError
from unpatch.policies.fingerprint import fingerprint
from unpatch.policies.mini.shape import TRAITS
from unpatch.policies.paths import refuse_lfs_pointer
from unpatch.policies.spec import OPTIONAL_METHODS, PolicySpec


def describe_mini(checkpoint: Path) -> PolicySpec:
    remedy = (
        "mini's checkpoint is the .safetensors file that `unpatch train-mini` writes. For another "
        "model, set policy.kind."
    )
    if checkpoint.is_dir():
        raise UnpatchError(f"policy.checkpoint: {checkpoint} is a folder. {remedy}")
    refuse_lfs_pointer(checkpoint)
    try:
        with safe_open(checkpoint, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
    except SafetensorError as error:
        raise UnpatchError(
            f"policy.checkpoint: {checkpoint} is cut short, or is not a safetensors file. {remedy}"
        ) from error
    if "mini" not in metadata:
        raise UnpatchError(f"policy.checkpoint: {checkpoint} is not one of mini's. {remedy}")
    sees = any(name.startswith("visual_encoder.") for name in names)
    return PolicySpec(
        **vars(TRAITS),
        kind="mini",
        weights=fingerprint([checkpoint]),
        source=checkpoint,
        files=(checkpoint,),
        abilities=OPTIONAL_METHODS if sees else frozenset(),
    )

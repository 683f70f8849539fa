"""Checks and loads a user's own policy class, named as `package.module:Class`."""

import inspect
import pkgutil
import sys
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from unpatch.errors import UnpatchError
from unpatch.policies import own_code
from unpatch.policies.fingerprint import fingerprint
from unpatch.policies.paths import files_in, refuse_lfs_pointer
from unpatch.policies.spec import OPTIONAL_METHODS, PolicySpec, Traits

_Index = Annotated[int, Field(ge=0)]
_Count = Annotated[int, Field(ge=1)]
_TRAITS: dict[str, Any] = {
    "cameras": Annotated[tuple[Literal["agent", "wrist"], ...], Field(min_length=1)],
    "image_size": Annotated[int, Field(ge=1, le=1024)],
    "chunk": _Count,
    "width": _Index,
    "editable_layers": _Index,
    "probe_layer": _Index,
    "sae_k": _Count,
    "batch_size": _Count,
    "gpu_batch_size": _Count | None,
    "draft": bool,
    "trained_on": dict[str, tuple[_Index, ...]],
    "patch_corner": tuple[_Index, _Index] | None,
    "training": dict[str, dict[str, Any]],
}


def describe_class(kind: str, checkpoint: Path | None) -> PolicySpec:
    """Imports and checks the class, and hashes its code and checkpoint without building it."""
    found = _imported(kind)
    traits = _checked_traits(kind, found)
    _check_methods(kind, found)
    if checkpoint and checkpoint.is_file():
        refuse_lfs_pointer(checkpoint)
    files = files_in(checkpoint) if checkpoint else []
    modules = own_code.imported_by(kind.partition(":")[0])
    code = own_code.files_of(modules)
    return PolicySpec(
        **traits,
        kind=kind,
        weights=fingerprint([*code, *files]),
        source=checkpoint,
        files=tuple(files),
        abilities=frozenset(name for name in OPTIONAL_METHODS if hasattr(found, name)),
        modules=modules,
        code=fingerprint(code),
    )


def load_class(spec: PolicySpec, device: str) -> Any:
    """Builds the class, after checking that its code is still the code that `spec` hashed."""
    before = set(sys.modules)
    found = _imported(spec.kind)
    if fingerprint(own_code.files_of(spec.modules)) != spec.code:
        raise UnpatchError(
            f"The code of {spec.kind} is not the code that the run began with. Every node needs "
            f"the same {', '.join(spec.modules)}. If you have edited it, run the command again."
        )
    policy = found(spec.source, device)
    if hidden := own_code.unforeseen(set(sys.modules) - before, spec.modules, spec.files):
        raise UnpatchError(
            f"{spec.kind} loads your module {hidden[0]} in a way that cannot be seen before it "
            "runs, so an edit there would leave old results in place. Put that module's folder on "
            "PYTHONPATH, and import it at the top of the class's file."
        )
    if not hasattr(getattr(policy, "model", None), "parameters"):
        raise UnpatchError(
            f"policy.kind: {spec.kind} needs an attribute `model`, the torch.nn.Module with all "
            "its weights. An empty torch.nn.Module() will do if it has none."
        )
    return policy


def _imported(kind: str) -> Any:
    module, _, name = kind.partition(":")
    if module == "__main__":
        raise UnpatchError(
            f"policy.kind: {name} is defined in the script or notebook that is running, which the "
            "processes that run the policy cannot import. Move the class to a file of its own, "
            f"such as my_policy.py, and name it as my_policy:{name}."
        )
    if module.endswith(".py") or "/" in module:
        raise UnpatchError(
            f"policy.kind: {module} is a path. Put its folder on PYTHONPATH, and name the class as "
            f"{Path(module).stem}:{name}."
        )
    try:
        return pkgutil.resolve_name(kind)
    except (Exception, SystemExit) as error:  # the user's module may raise anything
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(
            f"{error.name}."
        )
        remedy = " It must be installed, or on PYTHONPATH." if is_absent else ""
        raise UnpatchError(
            f"policy.kind: cannot import {kind} ({type(error).__name__}: {error}).{remedy}"
        ) from error


def _checked_traits(kind: str, found: Any) -> dict[str, Any]:
    """Validates the class's traits. Lists become tuples, and NumPy's numbers become Python's."""
    if not isinstance(getattr(found, "traits", None), Traits):
        raise UnpatchError(f"policy.kind: {kind} needs a class attribute `traits = Traits(…)`.")
    traits: dict[str, Any] = {}
    for name in (field.name for field in fields(Traits)):
        value = getattr(found.traits, name)
        try:
            traits[name] = TypeAdapter(_TRAITS[name]).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise UnpatchError(f"{kind}: Traits({name}={value!r}) is wrong. {problem}.") from error
    if len(set(traits["cameras"])) < len(traits["cameras"]):
        raise UnpatchError(f"{kind}: Traits(cameras={traits['cameras']}) names a camera twice.")
    return traits


def _check_methods(kind: str, found: Any) -> None:
    if not callable(getattr(found, "act", None)):
        raise UnpatchError(f"policy.kind: {kind} needs a method `act(self, observation, hooks)`.")
    try:
        inspect.signature(found).bind("checkpoint", "device")
    except TypeError as error:
        raise UnpatchError(
            f"policy.kind: {kind} must be a class with `__init__(self, checkpoint, device)`."
        ) from error

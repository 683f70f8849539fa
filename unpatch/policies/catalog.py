"""The kinds of policy: `mini`, `smolvla`, `pi05`, `remote`, or a user's `package.module:Class`."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from unpatch.errors import UnpatchError
from unpatch.policies.actions import Gripper
from unpatch.policies.fingerprint import fingerprint
from unpatch.policies.mini import shape
from unpatch.policies.spec import Choices, PolicySpec, Traits, Use

if TYPE_CHECKING:
    from unpatch.policies.protocol import Policy

CLASSES = {
    "mini": "unpatch.policies.mini.policy:MiniPolicy",
    "smolvla": "unpatch.policies.vla.policy:FlowPolicy",
    "pi05": "unpatch.policies.vla.policy:FlowPolicy",
    "remote": "unpatch.policies.remote.policy:RemotePolicy",
}
OPTIONAL_METHODS = frozenset({"estimate", "visual_encoder", "embed_words"})


def describe(
    kind: str,
    checkpoint: Path | str | None = None,
    use: Use | None = None,
    gripper: Mapping[str, float] | None = None,
    **choices: Any,
) -> PolicySpec:
    """Checks a policy as far as that can be done without loading it. See `Choices`."""
    chosen = Choices(
        checkpoint=checkpoint, gripper=Gripper(**gripper) if gripper else None, **choices
    )
    if kind in ("smolvla", "pi05"):
        from unpatch.policies.vla.checkpoint import describe_vla

        return describe_vla(kind, chosen, use or Use())
    if kind == "remote":
        from unpatch.policies.remote.client import describe_server

        return describe_server(chosen)

    if isinstance(checkpoint, str) or (checkpoint and not checkpoint.exists()):
        raise UnpatchError(f"policy.checkpoint: {checkpoint} does not exist.")
    if kind == "mini":
        checkpoint, traits, code = checkpoint or shape.BUNDLED_WEIGHTS, shape.TRAITS, []
        abilities = OPTIONAL_METHODS if _mini_sees(checkpoint) else frozenset()
    else:
        users_class = _users_class(kind)
        traits, code = users_class.traits, _code_of(kind)
        abilities = frozenset(name for name in OPTIONAL_METHODS if hasattr(users_class, name))
    paths = [checkpoint, *sorted(checkpoint.rglob("*"))] if checkpoint else []
    files = tuple(path for path in paths if path.is_file())
    return PolicySpec(
        **vars(traits),
        kind=kind,
        weights=fingerprint([*code, *files]),
        source=checkpoint,
        files=files,
        abilities=abilities,
        code=fingerprint(code) if code else "",
    )


def load(spec: PolicySpec, device: str = "cpu") -> Policy:
    if spec.code:
        _users_class(spec.kind)
        if fingerprint(_code_of(spec.kind)) != spec.code:
            raise UnpatchError(f"The code of {spec.kind} is not the code that the run began with.")
    return _imported(CLASSES.get(spec.kind, spec.kind))(spec.source, device)


def _imported(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def _mini_sees(checkpoint: Path) -> bool:
    try:
        with safe_open(checkpoint, "numpy") as file:
            (file.metadata() or {})["mini"]
            return any(name.startswith("visual_encoder.") for name in file.keys())  # noqa: SIM118
    except (OSError, SafetensorError, KeyError) as error:
        raise UnpatchError(f"policy.checkpoint: {checkpoint} is not one of mini's.") from error


def _users_class(kind: str) -> Any:
    try:
        found = _imported(kind)
    except Exception as error:  # the user's module may raise anything
        raise UnpatchError(
            f"policy.kind: cannot import {kind} ({type(error).__name__}: {error}). "
            "It must be installed, or on PYTHONPATH."
        ) from error
    if not isinstance(getattr(found, "traits", None), Traits):
        raise UnpatchError(f"policy.kind: {kind} needs a class attribute `traits = Traits(…)`.")
    return found


def _code_of(kind: str) -> list[Path]:
    """The whole top-level package, since an edit anywhere in it may change the actions."""
    top = sys.modules[kind.partition(":")[0].partition(".")[0]]
    if hasattr(top, "__path__"):
        return sorted(path for folder in top.__path__ for path in Path(folder).rglob("*.py"))
    return [Path(str(top.__file__))]

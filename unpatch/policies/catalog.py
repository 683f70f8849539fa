"""The kinds of policy: `mini`, `smolvla`, `pi05`, `remote`, or a user's `package.module:Class`."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unpatch.errors import UnpatchError
from unpatch.policies.actions import Gripper
from unpatch.policies.custom import describe_class, load_class
from unpatch.policies.mini.checkpoint import describe_mini
from unpatch.policies.mini.shape import BUNDLED_WEIGHTS
from unpatch.policies.paths import refuse_url
from unpatch.policies.spec import Choices, PolicySpec, Use

if TYPE_CHECKING:
    from unpatch.policies.protocol import Policy

CLASSES = {
    "mini": "unpatch.policies.mini.policy:MiniPolicy",
    "smolvla": "unpatch.policies.vla.policy:FlowPolicy",
    "pi05": "unpatch.policies.vla.policy:FlowPolicy",
    "remote": "unpatch.policies.remote.policy:RemotePolicy",
}


def describe(
    kind: str,
    checkpoint: Path | str | None = None,
    use: Use | None = None,
    gripper: Mapping[str, float] | None = None,
    **choices: Any,
) -> PolicySpec:
    """Checks a policy as far as that can be done without loading it, and returns its spec.

    `use` says how the run will call it. The other arguments after `kind` are fields of `Choices`.
    """
    chosen = Choices(
        checkpoint=checkpoint, gripper=Gripper(**gripper) if gripper else None, **choices
    )
    if kind in ("smolvla", "pi05"):
        from unpatch.policies.vla.checkpoint import describe_vla

        return describe_vla(kind, chosen, use or Use())
    if kind == "remote":
        from unpatch.policies.remote.survey import describe_server

        return describe_server(chosen, use or Use())

    if checkpoint:
        refuse_url(checkpoint, "policy.checkpoint:")
    if isinstance(checkpoint, str):
        raise UnpatchError(
            f"policy.checkpoint: {checkpoint} does not exist. Only the kinds smolvla and pi05 take "
            f"a name on the Hugging Face hub, and policy.kind is {kind}."
        )
    if checkpoint and not checkpoint.exists():
        raise UnpatchError(f"policy.checkpoint: {checkpoint} does not exist.")
    if kind == "mini":
        return describe_mini(checkpoint or BUNDLED_WEIGHTS)
    return describe_class(kind, checkpoint)


def load(spec: PolicySpec, device: str = "cpu") -> Policy:
    """Builds the policy that `describe` has checked, with its weights on `device`."""
    if spec.kind in CLASSES:
        return pkgutil.resolve_name(CLASSES[spec.kind])(spec.source, device)
    return load_class(spec, device)

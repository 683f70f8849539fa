"""The keys of an entry of `policy`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from unpatch.fields import Choice, Count, Many, Name, Number, Section, folded, suggestion
from unpatch.policies.remote.url import websocket_url

_LOCAL = {"checkpoint", "batch_size", "per_gpu"}
_VLA = _LOCAL | {"cameras", "tokenizer", "precision", "compile", "gripper"}
# The keys that only some kinds take. A user's class takes those of `mini`.
KEYS_OF_KIND = {
    "mini": _LOCAL,
    "smolvla": _VLA | {"shifted_positions"},
    "pi05": _VLA | {"chunk", "state_in_prompt", "pad_state"},
    "remote": {"url", "cameras", "image_size", "gripper", "one_at_a_time"},
}
_SOME_KINDS = set().union(*KEYS_OF_KIND.values())


def _kind(kind: str) -> str:
    name = folded(kind).replace("π", "pi").replace(".", "").replace("_", "")
    if ":" not in kind and name not in KEYS_OF_KIND:
        raise ValueError(
            f"'{kind}' is no kind of policy, nor a class named as package.module:Class. "
            + suggestion(name, KEYS_OF_KIND)
        )
    return kind if ":" in kind else name


class GripperConfig(Section):
    open: Number
    closed: Number

    @model_validator(mode="after")
    def _they_differ(self) -> Self:
        if self.open == self.closed:
            raise ValueError("'open' and 'closed' must differ")
        return self


class PolicyConfig(Section):
    kind: Annotated[str, AfterValidator(_kind)] = "mini"
    name: Name | None = None
    checkpoint: Path | str | None = None  # a string is a hub name
    replan_every: Count = 5
    render: Choice[Literal["draft", "full"]] | None = None
    batch_size: Annotated[Count, Field(le=1024)] | None = None
    per_gpu: Annotated[Count, Field(le=16)] | None = None
    cameras: Many[Choice[Literal["agent", "wrist"]]] | None = None
    tokenizer: Path | str | None = None
    precision: Choice[Literal["float32", "bfloat16"]] | None = None
    compile: bool | None = None
    chunk: Annotated[Count, Field(le=1024)] | None = None
    state_in_prompt: bool | None = None
    pad_state: bool | None = None
    shifted_positions: bool | None = None
    gripper: GripperConfig | None = None
    url: Annotated[str, AfterValidator(websocket_url)] | None = None
    image_size: Annotated[Count, Field(le=1024)] | None = None
    one_at_a_time: bool | None = None

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def choices(self) -> dict[str, Any]:
        return self.model_dump(include=_SOME_KINDS - {"batch_size", "per_gpu", "compile"})

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for key in sorted(_SOME_KINDS - KEYS_OF_KIND.get(self.kind, _LOCAL)):
            if getattr(self, key) is not None:
                raise ValueError(f"'{key}' has no effect on a policy of the kind {self.kind}")
        if self.kind == "remote" and not self.url:
            raise ValueError("a remote policy needs a url, such as ws://127.0.0.1:8000")
        return self

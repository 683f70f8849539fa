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
    """`mini`, [`smolvla`, `pi05`](vlas.md), [`remote`](serving.md) or
    [`package.module:Class`](policies.md#your-own-policy)."""
    name: Name | None = None
    """Its label in the tables. The default is the kind."""
    checkpoint: Path | str | None = None  # a string is a hub name
    """A path or, for the VLAs, a hub name with an optional `@revision`. The defaults are the
    bundled `mini`, `HuggingFaceVLA/smolvla_libero` and `lerobot/pi05_libero_finetuned`."""
    replan_every: Count = 5
    """The steps between policy calls. It is at most 10 where a patch shows in intervals."""
    render: Choice[Literal["draft", "full"]] | None = None
    """The default is [`draft`](simulator.md#draft-rendering) for `mini`, and otherwise `full`."""
    batch_size: Annotated[Count, Field(le=1024)] | None = None
    """The rows in every forward pass. The default is 4, and for the VLAs 16, or 1 on a CPU."""
    per_gpu: Annotated[Count, Field(le=16)] | None = None
    """How many copies share a GPU. The default is 1."""
    cameras: Many[Choice[Literal["agent", "wrist"]]] | None = None
    """For VLAs and `remote`: the cameras that it sees, by default both. One left out is black."""
    tokenizer: Path | str | None = None
    """For VLAs: a folder, hub name or SentencePiece file. The default is the checkpoint's."""
    precision: Choice[Literal["float32", "bfloat16"]] | None = None
    """For VLAs. The default is as stored, or `float32` on a CPU."""
    compile: bool | None = None
    """For VLAs: whether to use the [fast path on a GPU](performance.md#models), as by default."""
    chunk: Annotated[Count, Field(le=1024)] | None = None
    """For openpi's checkpoints: their `action_horizon`. The default is 10."""
    state_in_prompt: bool | None = None
    """For openpi's checkpoints: their `discrete_state_input`. The default is false."""
    pad_state: bool | None = None
    """For lerobot's π0.5: whether the prompt's state is padded to 32 values, as lerobot 0.4 does.
    An adapter from 0.4 or 0.5.0 needs it. The default is what the checkpoint shows."""
    shifted_positions: bool | None = None
    """For SmolVLA: true if it was trained in float32 under transformers 4.55 to 4.57."""
    gripper: GripperConfig | None = None
    """For VLAs and `remote`: the actions with which the policy opens and closes the gripper. The
    default is LIBERO's, `{open: -1, closed: 1}`."""
    url: Annotated[str, AfterValidator(websocket_url)] | None = None
    """For `remote`. A key for the server goes in `UNPATCH_API_KEY`, never in the address."""
    image_size: Annotated[Count, Field(le=1024)] | None = None
    """For `remote`: the side of the images that it is sent. The default is 224."""
    one_at_a_time: bool | None = None
    """For `remote`: whether [only one episode may run at a time](serving.md#servers-with-state).
    By default a test finds out."""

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

"""openpi's messages: MessagePack, with NumPy's arrays and scalars as tagged maps."""

from typing import Any

import msgpack
import numpy as np

IMAGE_KEYS = {"agent": "observation/image", "wrist": "observation/wrist_image"}
STATE_KEY, PROMPT_KEY = "observation/state", "prompt"
RESET_KEY = "reset"
SEED_KEY, UNCHECKED_KEY = "noise_seed", "unchecked"  # which only `unpatch serve` reads
LARGEST_MESSAGE = 2**26


def pack(message: Any) -> bytes:
    return msgpack.packb(message, default=_tagged)


def unpack(content: bytes) -> Any:
    return msgpack.unpackb(content, object_hook=_untagged)


def _tagged(value: np.ndarray | np.generic) -> dict[bytes, Any]:
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    described = {b"dtype": value.dtype.str, b"shape": value.shape}
    return {b"__ndarray__": True, b"data": value.tobytes(), **described}


def _untagged(value: dict[Any, Any]) -> Any:
    if b"__ndarray__" in value:  # `frombuffer` refuses objects, whose bytes would be pointers
        return np.frombuffer(value[b"data"], value[b"dtype"]).reshape(value[b"shape"])
    if b"__npgeneric__" in value:
        return np.dtype(value[b"dtype"]).type(value[b"data"])
    return value

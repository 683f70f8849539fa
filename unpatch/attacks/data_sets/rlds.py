"""Reads RLDS data sets in TFRecord files, such as OpenVLA's `modified_libero_rlds`."""

import functools
import mmap
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from unpatch.attacks.data_sets.demonstration import Demonstration, decoded, reading, tasks_called
from unpatch.errors import UnpatchError
from unpatch.sim.tasks import Task

SHARD = re.compile(r".+\.tfrecords?(-\d+-of-\d+)?")
_OBSERVATION = "steps/observation/"
_STATE, _INSTRUCTION = f"{_OBSERVATION}state", "steps/language_instruction"
_ORIGINAL = "episode_metadata/file_path"  # the HDF5 file that an episode was converted from
_PICTURE_STARTS = (b"\xff\xd8\xff", b"\x89PNG")  # JPEG and PNG
_FLOATS = 2  # a tf.train.Feature's field; 1 has byte strings and 3 whole numbers
type Features = Mapping[str, memoryview]  # each a tf.train.Feature, parsed only if it is needed


def demonstrations_in(shards: Sequence[Path], tasks: Sequence[Task]) -> Iterator[Demonstration]:
    """Yields the episodes in these files that may show one of `tasks`."""
    for shard in shards:
        with reading(shard):
            for features in map(_features, _records(shard)):
                _check_has(shard, features, _INSTRUCTION)
                meant = tasks_called(Path(_text(features, _ORIGINAL)).stem)
                meant = meant or tasks_called(_text(features, _INSTRUCTION))
                if set(meant) & set(tasks):
                    yield _demonstration(shard, meant, features)


def _demonstration(shard: Path, tasks: tuple[Task, ...], features: Features) -> Demonstration:
    _check_has(shard, features, _STATE)
    if next(_fields(features[_STATE]))[0] != _FLOATS:
        raise UnpatchError(f"{shard.parent} does not hold {_STATE} as plain float32 values.")
    steps = len(_values(features[_INSTRUCTION]))
    states = np.frombuffer(b"".join(_values(features[_STATE])), "<f4").reshape(steps, -1)
    pictures = {
        key.removeprefix(_OBSERVATION): encoded
        for key, feature in features.items()
        if key.startswith(_OBSERVATION) and len(encoded := _values(feature)) == steps
        if bytes(encoded[0][:4]).startswith(_PICTURE_STARTS)
    }
    frame = functools.partial(_frame, shard, pictures)
    keys = tuple(sorted(pictures))
    return Demonstration(shard.parent, tasks, states, keys, frame, upside_down=False)


def _frame(
    shard: Path, pictures: Mapping[str, Sequence[memoryview]], key: str, step: int
) -> np.ndarray:
    with reading(shard):
        return decoded(bytes(pictures[key][step]))


def _check_has(shard: Path, features: Features, key: str) -> None:
    if key not in features:
        raise UnpatchError(
            f"{shard.parent} is not in the layout of OpenVLA's modified_libero_rlds: it has no "
            f"{key}. Its features are {', '.join(sorted(features)):.400}."
        )


def _records(shard: Path) -> Iterator[memoryview]:
    """Yields the records of a TFRecord file.

    Each has 8 bytes of length and a checksum before it, and another checksum after it. The file is
    memory-mapped, so that only the frames that are used are read from its gigabytes.
    """
    with shard.open("rb") as file:
        rest = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))
    while rest:
        end = 12 + int.from_bytes(rest[:8], "little")
        if end == 12 or end + 4 > len(rest):
            raise EOFError("a record is not whole")
        yield rest[12:end]
        rest = rest[end + 4 :]


def _features(example: memoryview) -> Features:
    """Parses a tf.train.Example, which is one message that lists pairs of a name and a feature."""
    pairs = (dict(_fields(pair)) for pair in _values(example))
    return {str(pair[1], "utf-8"): pair[2] for pair in pairs}


def _text(features: Features, key: str) -> str:
    return next((str(value, "utf-8") for value in _values(features.get(key, memoryview(b"")))), "")


def _values(message: memoryview) -> list[memoryview]:
    """Returns the entries of the list that a message wraps."""
    return [value for _, listed in _fields(message) for _, value in _fields(listed)]


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yields a protobuf message's fields with their numbers. An Example's all have a length."""
    at = 0
    while at < len(message):
        number, wire_type = divmod(message[at], 8)
        if wire_type != 2:
            raise ValueError("a record is not a tf.train.Example")
        length = shift = 0
        while True:  # seven bits to a byte, and the eighth says that more follow
            at += 1
            length, shift = length | (message[at] & 0x7F) << shift, shift + 7
            if message[at] < 0x80:
                break
        at += 1 + length
        yield number, message[at - length : at]

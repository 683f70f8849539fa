"""Turns instructions and states into token ids, in the way that the checkpoint was trained."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unpatch.errors import UnpatchError
from unpatch.policies.vla.blueprint import STATE_SIZE, Blueprint

BIN_EDGES = np.linspace(-1, 1, 257)[:-1]
ZERO_BIN, PADDED_SIZE = 128, 32
Encode = Callable[[str, bool], list[int]]  # encodes a text, with or without special tokens


class Prompter:
    """Tokenises prompts, padded to the longest that the run can give so that calls have one shape.

    Args:
        blueprint: The checkpoint's settings, with its tokenizer and the run's instructions.
        vocabulary: The number of tokens that the model knows.
    """

    def __init__(self, blueprint: Blueprint, vocabulary: int) -> None:
        self._prompt, instructions = blueprint.processing.prompt, blueprint.use.instructions
        encode, tokens = _read_tokenizer(blueprint.tokenizer)
        # A model's table is rounded up, and a tokenizer may add a few tokens of its own.
        if abs(tokens - vocabulary) > 0.05 * vocabulary:
            raise UnpatchError(
                f"The tokenizer {blueprint.tokenizer} is another model's: it has {tokens} tokens, "
                f"and this model has {vocabulary}. Set policy.tokenizer to the model's own."
            )
        self._encode = functools.lru_cache(4096)(encode)
        self._padding = [ZERO_BIN] * (PADDED_SIZE - STATE_SIZE) * blueprint.quirks.padded_state
        longest_bin = max(range(-1, 256), key=lambda bin: len(self._encode(f" {bin}", False)))
        lengths = [len(self.ids(text, [longest_bin] * STATE_SIZE)) for text in instructions]
        self.slots = max(lengths, default=0)

    def __call__(self, instructions: Sequence[str], state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the prompts' ids, and which are not padding. `state` must be normalised."""
        bins = np.digitize(state.numpy(force=True), BIN_EDGES) - 1
        rows = [self.ids(*row) for row in zip(instructions, bins.tolist(), strict=True)]
        return _padded(rows, self.slots, state.device)

    def bare(self, instructions: Sequence[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """Tokenises the instructions alone, without the rest of the prompt."""
        return _padded([self._encode(text, False) for text in instructions], 0, device)

    def ids(self, instruction: str, state_bins: Sequence[int]) -> list[int]:
        prompt = self._prompt
        if prompt.cleans:
            instruction = instruction.strip().replace("_", " ").replace("\n", " ")
        text = prompt.template.format(
            task=instruction.removesuffix("\n"),
            state=" ".join(map(str, [*state_bins, *self._padding])),
        )
        ending = self._encode("\n", False) if prompt.newline_apart else []
        return (self._encode(text, True) + ending)[: prompt.most_tokens]


def _padded(rows: list[list[int]], slots: int, device: torch.device) -> tuple[Tensor, Tensor]:
    slots = max(slots, *map(len, rows))
    ids = torch.tensor([row + [-1] * (slots - len(row)) for row in rows], device=device)
    return ids.clamp(min=0), ids >= 0


def _read_tokenizer(path: Path) -> tuple[Encode, int]:
    """Returns the tokenizer's encoding function, and the size of its vocabulary."""
    try:
        if path.is_file():
            from sentencepiece import SentencePieceProcessor

            pieces = SentencePieceProcessor(model_file=str(path))
            return lambda text, special: pieces.encode(text, add_bos=special), len(pieces)
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(path)
        size = len(tokenizer)
        return lambda text, special: tokenizer.encode(text, add_special_tokens=special), size
    except Exception as error:  # each library has its own kinds of error for a foreign file
        raise UnpatchError(
            f"The tokenizer {path} cannot be read ({error}). Set policy.tokenizer to a folder "
            "that transformers saved, or to a SentencePiece .model file."
        ) from error

"""The sizes that others must know, apart from the model so that reading them needs no torch."""

from pathlib import Path

BUNDLED_WEIGHTS = Path(__file__).with_name("mini.safetensors")
IMAGE_SIZE = 128
GRID = 8  # image tokens along a side
LAYERS = 5
CHUNK = 10

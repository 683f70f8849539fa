"""The sizes that others must know, apart from the model so that reading them needs no torch."""

from pathlib import Path

from unpatch.policies.spec import Traits

BUNDLED_WEIGHTS = Path(__file__).with_name("mini.safetensors")
IMAGE_SIZE = 128
GRID = 8  # image tokens along a side
LAYERS = 5
WIDTH = 96
CHUNK = 10

TRAITS = Traits(
    cameras=("agent",),
    image_size=IMAGE_SIZE,
    chunk=CHUNK,
    width=WIDTH,
    editable_layers=LAYERS - 1,
    draft=True,
    trained_on={"libero_10": tuple(range(10))},
    # Where the attack differs from the paper's. Chosen on development layouts.
    uada={
        "dof": (1, 2, 3, 7),
        "updates": 800,
        "batch": 16,
        "updates_per_batch": 1,
        "learning_rate": 0.15,
        "warp": False,
        "anywhere": False,
    },
)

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
    # These defaults differ from the papers'. They were chosen on development layouts.
    training={
        "attack": {"updates": 800, "batch": 16, "updates_per_batch": 1, "learning_rate": 0.15}
        | {"warp": False, "anywhere": False},
        "uada": {"dof": (1, 2, 3, 7)},
        "tma": {"dof": (1, 2, 3, 7)},
        "edpa": {"updates": 800, "learning_rate": 0.03, "anywhere": False},
        "finetune": {
            "updates": 1500,
            "learning_rate": 2e-3,
            "restart_every": 100,
            "patch_step": 0.03,
        },
    },
)

"""The sizes of each model, and where its parts lie in a checkpoint."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from unpatch.errors import UnpatchError
from unpatch.policies.vla.blueprint import Architecture, Stack
from unpatch.policies.vla.files import Stored, find_tensor


class Places(NamedTuple):
    """The prefixes of the tensors' names in a checkpoint, for each part of a model."""

    vision: str
    projector: str
    backbone: str
    expert: str


SMOLVLA = Places(
    "vlm_with_expert.vlm.model.vision_model",
    "vlm_with_expert.vlm.model.connector.modality_projection.proj",
    "vlm_with_expert.vlm.model.text_model",
    "vlm_with_expert.lm_expert",
)
PI05 = Places(
    "paligemma_with_expert.paligemma.model.vision_tower",
    "paligemma_with_expert.paligemma.model.multi_modal_projector.linear",
    "paligemma_with_expert.paligemma.model.language_model",
    "paligemma_with_expert.gemma_expert.model",
)
PLACES = {"smolvla": SMOLVLA, "pi05": PI05}
PI05_VOCABULARY = f"{PI05.backbone}.embed_tokens.weight"
PI05_TIED_VOCABULARY = "paligemma_with_expert.paligemma.lm_head.weight"  # often the only one saved
SIGLIP_HEADS = 16
DEPTH_AT_WIDTH = {1152: 27, 2048: 18, 1024: 18}  # of SigLIP, Gemma 2B and Gemma 300M


def is_bfloat16(kind: str, tensors: dict[str, Stored]) -> bool:
    queries = f"{PLACES[kind].backbone}.layers.0.self_attn.q_proj.weight"
    return find_tensor(tensors, queries).dtype == "BF16"


def smolvla(folder: Path, config: dict[str, Any], vlm: dict[str, Any]) -> Architecture:
    """Reads SmolVLA's sizes from its `config` and from `vlm`, its backbone's config."""
    text, seeing = vlm["text_config"], vlm["vision_config"]
    if list(config["resize_imgs_with_padding"] or ()) != [seeing["image_size"]] * 2:
        raise UnpatchError(
            f"{folder} does not resize its images to its backbone's {seeing['image_size']} px, "
            "which unpatch does not reproduce. Run it as a policy class of your own."
        )

    width, heads = seeing["hidden_size"], seeing["num_attention_heads"]
    depth, epsilon = seeing.get("num_hidden_layers", 12), seeing.get("layer_norm_eps", 1e-6)
    vision = Stack(depth, width, heads, heads, width // heads, epsilon)
    depth = text["num_hidden_layers"]
    if config["num_vlm_layers"] > 0:
        depth = min(depth, config["num_vlm_layers"])
    sizes = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    width, heads, kv_heads, head_size = (text[size] for size in sizes)
    backbone = Stack(depth, width, heads, kv_heads, head_size, text.get("rms_norm_eps", 1e-6))
    expert = backbone._replace(
        depth=config["num_expert_layers"] if config["num_expert_layers"] > 0 else depth,
        width=int(backbone.width * config["expert_width_multiplier"]),
    )
    every = config["self_attn_every_n_layers"]
    cross = tuple(
        layer
        for layer in range(depth)
        if "cross" in config["attention_mode"] and (every <= 0 or layer % every)
    )
    return Architecture(vision, backbone, expert, seeing["image_size"], vlm["scale_factor"], cross)


def pi05(tensors: dict[str, Stored]) -> Architecture:
    """Reads π0.5's sizes from its tensors' shapes, since openpi saves no sizes."""

    def shape(name: str) -> tuple[int, ...]:
        return find_tensor(tensors, f"{name}.weight").shape

    def depth(width: int, *places: str) -> int:
        pattern = re.compile(rf"(?:{'|'.join(places)})\.(?:encoder\.)?layers\.(\d+)\.")
        last = max(int(found[1]) for name in tensors if (found := pattern.match(name)))
        return DEPTH_AT_WIDTH.get(width, last + 1)

    def gemma(place: str) -> Stack:
        queries, width = shape(f"{place}.layers.0.self_attn.q_proj")
        head_size, _ = shape(f"{place}.layers.0.self_attn.k_proj")
        layers = depth(width, PI05.backbone, PI05.expert)
        return Stack(layers, width, queries // head_size, 1, head_size)

    tokens, width = shape(f"{PI05.vision}.embeddings.position_embedding")
    stride = shape(f"{PI05.vision}.embeddings.patch_embedding")[-1]
    shape(f"{PI05.vision}.encoder.layers.0.layer_norm1")
    heads = SIGLIP_HEADS
    vision = Stack(depth(width, PI05.vision), width, heads, heads, width // heads)
    return Architecture(
        vision, gemma(PI05.backbone), gemma(PI05.expert), math.isqrt(tokens) * stride
    )

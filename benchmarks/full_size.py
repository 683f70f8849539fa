"""Builds checkpoints of the real models' sizes with lerobot, for want of the trained ones.

SmolVLA gets its real backbone and an untrained action expert. Run this file to write one:

    python benchmarks/full_size.py runs/smolvla-backbone
"""

import sys
from pathlib import Path
from typing import Any

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.factory import make_pre_post_processors

BACKBONE = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
CAMERAS = ("observation.images.image", "observation.images.image2")
VOCABULARY = {"smolvla": 49280, "pi05": 257152}


def settings(device: str) -> dict[str, Any]:
    inputs = {name: PolicyFeature(FeatureType.VISUAL, (3, 256, 256)) for name in CAMERAS}
    inputs["observation.state"] = PolicyFeature(FeatureType.STATE, (8,))
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (7,))}
    return {"input_features": inputs, "output_features": outputs, "device": device}


def save(policy: Any, folder: Path) -> tuple[Any, Any]:
    """With statistics of about LIBERO's size. Returns lerobot's processors."""
    centres = {"observation.state": [0, 0, 0.8, 3, 0, 0, 0.03, -0.03], "action": [0.0] * 7}
    spreads = {"observation.state": [0.1, 0.15, 0.4, 0.3, 0.9, 0.3, 0.015, 0.015]}
    spreads["action"] = [0.3, 0.3, 0.3, 0.04, 0.06, 0.08, 1]
    statistics = {}
    for key in centres:
        mean, std = torch.tensor(centres[key]), torch.tensor(spreads[key])
        statistics[key] = {"mean": mean, "std": std, "q01": mean - 2 * std, "q99": mean + 2 * std}
    processors = make_pre_post_processors(policy.config, dataset_stats=statistics)
    for part in (policy, *processors):
        part.save_pretrained(folder)
    return processors


def smolvla(device: str = "cpu", backbone: str = BACKBONE, real_weights: bool = True) -> Any:
    from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
    from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy

    torch.manual_seed(0)
    config = SmolVLAConfig(
        vlm_model_name=backbone, load_vlm_weights=real_weights, **settings(device)
    )
    return SmolVLAPolicy(config).to(device).eval()


def untrained(kind: str, device: str, parts: Path, tiny: bool) -> Any:
    """With random weights and a made-up tokenizer, so that nothing is downloaded."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import tiny_vlas

    if tiny:
        return getattr(tiny_vlas, kind)(parts).policy
    tokenizer = tiny_vlas.write_tokenizer(parts, VOCABULARY[kind])
    if kind == "pi05":
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        config = tiny_vlas.PI05Config(
            text_tokenizer_name=tokenizer, dtype=dtype, **settings(device)
        )
        with torch.device(device):
            return tiny_vlas.modeling_pi05.PI05Policy(config).eval()
    text = {"model_type": "llama", "vocab_size": VOCABULARY[kind], "hidden_size": 960}
    text |= {"head_dim": 64, "num_hidden_layers": 32, "intermediate_size": 2560}
    text |= {"num_attention_heads": 15, "num_key_value_heads": 5, "pad_token_id": 0}
    text |= {"rms_norm_eps": 1e-5}
    vision = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
    vision |= {"num_attention_heads": 12, "image_size": 512, "patch_size": 16}
    sizes = {"text_config": text, "vision_config": vision, "scale_factor": 4, "pad_token_id": 0}
    tiny_vlas.SmolVLMConfig(**sizes).save_pretrained(parts)
    with tiny_vlas.tiny_sizes():  # for its stand-in of SmolVLM's processor
        return smolvla(device, tokenizer, real_weights=False)


if __name__ == "__main__":
    save(smolvla(), Path(sys.argv[1]))

"""Tiny SmolVLA and π0.5 checkpoints, built and saved by lerobot's own classes."""

import contextlib
import io
import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import safetensors.torch
import sentencepiece
import torch
from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from lerobot.policies.pi05.processor_pi05 import make_pi05_pre_post_processors
from lerobot.policies.smolvla import smolvlm_with_expert
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
from lerobot.policies.smolvla.processor_smolvla import make_smolvla_pre_post_processors
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast, SmolVLMConfig

from unpatch.sim.tasks import all_instructions

VOCABULARY, WIDTH, DEPTH, VISION_WIDTH = 400, 48, 4, 32
AGENT, WRIST = "observation.images.image", "observation.images.image2"
CORPUS = [*all_instructions(), "Task: State: Action: 0 1 2 3 4 5 6 7 8 9 - , ;"]


def statistics():
    def spread(centre, radius):
        centre, radius = torch.tensor(centre), torch.tensor(radius)
        widths = {"min": -1.3, "q01": -1.0, "mean": 0.1, "q99": 1.0, "max": 1.2}
        return {name: centre + width * radius for name, width in widths.items()} | {
            "std": radius / 2
        }

    return {
        "observation.state": spread(
            [-0.05, 0.03, 0.8, 3.0, -0.2, -0.1, 0.02, -0.02],
            [0.3, 0.3, 0.4, 0.5, 1, 0.6, 0.02, 0.02],
        ),
        "action": spread([0.05, 0.1, -0.1, 0, 0, 0, 0], [0.7, 0.8, 0.9, 0.1, 0.15, 0.3, 1]),
    }


def features(cameras=(AGENT, WRIST), state=8):
    inputs = {name: PolicyFeature(FeatureType.VISUAL, (3, 256, 256)) for name in cameras}
    inputs["observation.state"] = PolicyFeature(FeatureType.STATE, (state,))
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (7,))}
    return {"input_features": inputs, "output_features": outputs, "device": "cpu"}


def write_tokenizer(folder, size=VOCABULARY):
    """Tokens beyond VOCABULARY only fill it up to `size`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<bos>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    stored = json.loads(tokenizer.to_str())
    stored["model"]["vocab"] |= {f"<{n}>": n for n in range(tokenizer.get_vocab_size(), size)}
    tokenizer = Tokenizer.from_str(json.dumps(stored))
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    return str(folder)


def write_sentencepiece(path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY,
        user_defined_symbols=["\n"],
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        minloglevel=2,
    )
    path.write_bytes(model.getvalue())
    return path


@contextlib.contextmanager
def tiny_sizes():
    """lerobot hard-codes π0.5's sizes, and wants two ids from SmolVLM's processor."""
    real_vlm = modeling_pi05.PaliGemmaForConditionalGenerationWithPiGemma
    real_expert = modeling_pi05.PiGemmaForCausalLM

    def gemma(variant):
        width = WIDTH if variant == "gemma_2b" else 32
        return modeling_pi05.GemmaConfig(width, DEPTH, 2 * width, 8, 1, 8)

    def vlm(config):
        vision = config.vision_config
        vision.hidden_size, vision.intermediate_size, vision.num_hidden_layers = VISION_WIDTH, 40, 2
        vision.projection_dim = WIDTH
        config.text_config.vocab_size = VOCABULARY
        return real_vlm(config)

    def expert(config):
        config.vocab_size = VOCABULARY
        return real_expert(config)

    ids = SimpleNamespace(tokenizer=SimpleNamespace(fake_image_token_id=0, global_image_token_id=0))
    with (
        mock.patch.multiple(
            modeling_pi05,
            get_gemma_config=gemma,
            PaliGemmaForConditionalGenerationWithPiGemma=vlm,
            PiGemmaForCausalLM=expert,
        ),
        mock.patch.object(smolvlm_with_expert.AutoProcessor, "from_pretrained", return_value=ids),
    ):
        yield


def smolvla(parts, cameras=(AGENT, WRIST), state=8, rename=None, **settings):
    """`parts` is a folder for the backbone's config and the tokenizer."""
    text = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "head_dim": 8}
    text |= {"num_hidden_layers": DEPTH + 1, "intermediate_size": 64, "rms_norm_eps": 1e-5}
    text |= {"num_attention_heads": 6, "num_key_value_heads": 2, "pad_token_id": 0}
    vision = {"hidden_size": VISION_WIDTH, "intermediate_size": 40, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 64, "patch_size": 8}
    SmolVLMConfig(
        text_config=text, vision_config=vision, scale_factor=2, pad_token_id=0
    ).save_pretrained(parts)
    settings = {"num_vlm_layers": DEPTH, "chunk_size": 12, "n_action_steps": 1} | settings
    config = SmolVLAConfig(
        vlm_model_name=write_tokenizer(parts),
        resize_imgs_with_padding=(64, 64),
        **features(cameras, state),
        **settings,
    )
    with tiny_sizes():
        policy = SmolVLAPolicy(config)
    before, after = make_smolvla_pre_post_processors(config, statistics())
    before.steps[0].rename_map = rename or {}
    return SimpleNamespace(policy=_randomised(policy), before=before, after=after)


def pi05(parts, normalisation="QUANTILES", cameras=(AGENT, WRIST), state=8, **settings):
    mode = NormalizationMode(normalisation)
    config = PI05Config(
        text_tokenizer_name=write_tokenizer(parts),
        normalization_mapping={"VISUAL": NormalizationMode.IDENTITY, "STATE": mode, "ACTION": mode},
        **features(cameras, state),
        **{"chunk_size": 10, "n_action_steps": 5, "image_resolution": (56, 56)} | settings,
    )
    with tiny_sizes():
        policy = modeling_pi05.PI05Policy(config)
    before, after = make_pi05_pre_post_processors(config, statistics())
    return SimpleNamespace(policy=_randomised(policy), before=before, after=after)


def save(stock, folder):
    for part in (stock.policy, stock.before, stock.after):
        part.save_pretrained(folder)
    return folder


def save_as_openpi(stock, folder):
    """As openpi's PyTorch training saves it: other names, tied weights once, no config."""
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for name, tensor in stock.policy.model.state_dict().items()
    }
    table = tensors.pop("paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight")
    tensors["paligemma_with_expert.paligemma.lm_head.weight"] = table
    write_norm_stats(folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


def write_norm_stats(folder):
    stats = {
        new: {name: statistics()[old][name].tolist() for name in ("mean", "std", "q01", "q99")}
        for old, new in (("observation.state", "state"), ("action", "actions"))
    }
    path = folder / "assets" / "physical-intelligence" / "libero" / "norm_stats.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"norm_stats": stats}))


def stock_actions(stock, frames, states, instructions, noise):
    """Through lerobot's processors and policy. `frames` is uint8 (batch, camera, size, size, 3)."""
    agent, wrist = (torch.tensor(np.array(frames)).movedim(-1, -3) / 255).unbind(1)
    batch = {AGENT: agent, WRIST: wrist, "observation.state": states, "task": list(instructions)}
    return stock.after(stock.policy.predict_action_chunk(stock.before(batch), noise=noise))


@torch.no_grad()
def _randomised(policy):
    """Fresh models start with zeros and ones, which would hide a tensor in the wrong place."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in policy.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.copy_(0.6 * values / weight[0].numel() ** 0.5)
        else:
            is_scale = "norm" in name and name.endswith("weight") and "language_model" not in name
            weight.copy_(is_scale + 0.1 * values)
    return policy.eval()

"""Converts an openpi JAX checkpoint of π0.5 to openpi's PyTorch layout, with its LoRA merged."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from unpatch.errors import UnpatchError
from unpatch.policies.paths import refuse_remote_target, refuse_url
from unpatch.policies.vla.architectures import PI05, PI05_TIED_VOCABULARY
from unpatch.policies.vla.folders import STEP, refuse_several_steps
from unpatch.policies.vla.openpi_format import read_statistics

Named = Iterator[tuple[str, np.ndarray]]
# This is the visual encoder's name in the version of transformers that openpi uses.
VISION = f"{PI05.vision}.vision_model"


def convert(
    source: Path,
    target: Path,
    chunk: int | None,
    state_in_prompt: bool | None,
    precision: str,
    lora_scale: float,
) -> int:
    """Writes the converted checkpoint, and returns how many weights had LoRA merged into them.

    A setting that is None is not recorded, so that each run says what it assumed.
    """
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UnpatchError(f"{target} already exists. Choose a new or empty folder.")
    refuse_remote_target(target)
    source = _jax_checkpoint(source)
    statistics, _, _ = read_statistics(source)
    params = _Params(_restore(source / "params"), lora_scale)
    tensors = {
        name: torch.tensor(np.ascontiguousarray(array)).to(_dtype(name, array, precision))
        for part in (_vision, _language, _heads)
        for name, array in part(params)
    }
    if params.left:
        raise UnpatchError(f"{source} has parameters that π0.5 does not: {min(params.left)}.")

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:  # so `target` is never partial
        folder = Path(scratch) / "checkpoint"
        (folder / statistics.relative_to(source)).parent.mkdir(parents=True)
        shutil.copyfile(statistics, folder / statistics.relative_to(source))
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        config = {"action_horizon": chunk, "discrete_state_input": state_in_prompt}
        given = {key: value for key, value in config.items() if value is not None}
        (folder / "config.json").write_text(json.dumps(given | {"precision": precision}, indent=2))
        folder.replace(target)
    return params.merged


def _jax_checkpoint(source: Path) -> Path:
    refuse_url(source, "The checkpoint")
    if not source.is_dir():
        raise UnpatchError(f"{source} is not a folder. Give the one that holds `params`.")
    source = source.absolute()
    source = source.parent if source.name == "params" else source
    if (source / "params").is_dir():
        return source
    if any(source.glob("*.safetensors")) or (source / STEP).is_dir():
        raise UnpatchError(f"{source} needs no converting. Give it as policy.checkpoint.")
    refuse_several_steps(source, str(source))
    raise UnpatchError(f"{source} is not an openpi JAX checkpoint: it has no `params` folder.")


class _Params:
    def __init__(self, arrays: dict[str, np.ndarray], lora_scale: float) -> None:
        self.left, self._lora_scale, self.merged = arrays, lora_scale, 0

    def take(self, name: str) -> np.ndarray:
        if name not in self.left:
            raise UnpatchError(f"The checkpoint lacks {name}. It is incomplete, or not of π0.5.")
        return self.left.pop(name).astype(np.float32, copy=False)

    def attention(self, name: str) -> np.ndarray:
        weight = self.take(f"{name}/w")
        if f"{name}/lora_a" not in self.left:
            return weight
        down, up = self.take(f"{name}/lora_a"), self.take(f"{name}/lora_b")
        if "attn_vec" in name:
            # openpi's einsum sums over the heads twice, so every head meets every head's `up`.
            up = up.sum(1, keepdims=True)
        self.merged += len(weight)
        return weight + self._lora_scale * (down @ up)

    def feed_forward(self, name: str) -> np.ndarray:
        weight = self.take(name)
        if f"{name}_lora_a" not in self.left:
            return weight
        self.merged += len(weight)
        # openpi does not scale these.
        return weight + self.take(f"{name}_lora_a") @ self.take(f"{name}_lora_b")


def _restore(folder: Path) -> dict[str, np.ndarray]:
    try:
        import jax
        import orbax.checkpoint as orbax
    except ImportError as error:
        raise UnpatchError("Converting needs an extra: pip install '.[convert]'") from error
    try:
        with orbax.PyTreeCheckpointer() as checkpointer:
            tree = {"params": checkpointer.metadata(folder).item_metadata.tree["params"]}
            as_numpy = jax.tree.map(lambda _: orbax.RestoreArgs(restore_type=np.ndarray), tree)
            restored = checkpointer.restore(folder, orbax.args.PyTreeRestore(tree, as_numpy))
    except Exception as error:  # orbax and tensorstore have many kinds of error
        raise UnpatchError(f"{folder} cannot be read as an orbax checkpoint: {error}") from error
    return {
        "/".join(part.key for part in path).removeprefix("PaliGemma/").removesuffix("/value"): array
        for path, array in jax.tree.leaves_with_path(restored["params"])
    }


def _vision(params: _Params) -> Named:
    kernel = params.take("img/embedding/kernel")
    width = kernel.shape[-1]
    yield f"{VISION}.embeddings.patch_embedding.weight", kernel.transpose(3, 2, 0, 1)
    yield f"{VISION}.embeddings.patch_embedding.bias", params.take("img/embedding/bias")
    yield f"{VISION}.embeddings.position_embedding.weight", params.take("img/pos_embedding")[0]
    blocks, attention = "img/Transformer/encoderblock", "MultiHeadDotProductAttention_0"
    layers = f"{VISION}.encoder.layers.{{}}"
    for old, new in {"LayerNorm_0": "layer_norm1", "LayerNorm_1": "layer_norm2"}.items():
        yield from _unstacked(f"{layers}.{new}.weight", params.take(f"{blocks}/{old}/scale"))
        yield from _unstacked(f"{layers}.{new}.bias", params.take(f"{blocks}/{old}/bias"))
    linears = {f"MlpBlock_0/Dense_{number}": f"mlp.fc{number + 1}" for number in range(2)}
    for old, new in {"query": "q", "key": "k", "value": "v", "out": "out"}.items():
        linears[f"{attention}/{old}"] = f"self_attn.{new}_proj"
    for old, new in linears.items():
        kernel, bias = params.take(f"{blocks}/{old}/kernel"), params.take(f"{blocks}/{old}/bias")
        kernel = kernel.reshape(-1, width, width) if attention in old else kernel
        yield from _unstacked(f"{layers}.{new}.weight", kernel.mT)
        yield from _unstacked(f"{layers}.{new}.bias", bias.reshape(len(bias), -1))
    yield f"{VISION}.post_layernorm.weight", params.take("img/Transformer/encoder_norm/scale")
    yield f"{VISION}.post_layernorm.bias", params.take("img/Transformer/encoder_norm/bias")
    yield from _dense(params, "img/head", PI05.projector)


def _language(params: _Params) -> Named:
    table = params.take("llm/embedder/input_embedding")
    yield PI05_TIED_VOCABULARY, table
    for place, suffix in ((PI05.backbone, ""), (PI05.expert, "_1")):
        layers = f"{place}.layers.{{}}"
        queries = params.attention(f"llm/layers/attn/q_einsum{suffix}").mT
        keys, values = params.attention(f"llm/layers/attn/kv_einsum{suffix}").mT.swapaxes(0, 1)
        output = params.attention(f"llm/layers/attn/attn_vec_einsum{suffix}")
        gate, up = params.feed_forward(f"llm/layers/mlp{suffix}/gating_einsum").swapaxes(0, 1)
        weights = {
            "self_attn.q_proj": _heads_joined(queries),
            "self_attn.k_proj": _heads_joined(keys),
            "self_attn.v_proj": _heads_joined(values),
            "self_attn.o_proj": _heads_joined(output).mT,
            "mlp.gate_proj": gate.mT,
            "mlp.up_proj": up.mT,
            "mlp.down_proj": params.feed_forward(f"llm/layers/mlp{suffix}/linear").mT,
        }
        for name, weight in weights.items():
            yield from _unstacked(f"{layers}.{name}.weight", weight)
    norms = {"pre_attention_norm": "input_layernorm", "pre_ffw_norm": "post_attention_layernorm"}
    for old, new in norms.items():
        scale = params.take(f"llm/layers/{old}/scale")
        yield from _unstacked(f"{PI05.backbone}.layers.{{}}.{new}.weight", scale)
        for name, stacked in _dense(params, f"llm/layers/{old}_1/Dense_0", f"{new}.dense"):
            yield from _unstacked(f"{PI05.expert}.layers.{{}}.{name}", stacked)
    yield f"{PI05.backbone}.norm.weight", params.take("llm/final_norm/scale")
    yield from _dense(params, "llm/final_norm_1/Dense_0", f"{PI05.expert}.norm.dense")


def _heads(params: _Params) -> Named:
    for name in ("action_in_proj", "action_out_proj", "time_mlp_in", "time_mlp_out"):
        yield from _dense(params, name, name)


def _dense(params: _Params, old: str, new: str) -> Named:
    yield f"{new}.weight", params.take(f"{old}/kernel").mT
    yield f"{new}.bias", params.take(f"{old}/bias")


def _heads_joined(weight: np.ndarray) -> np.ndarray:
    """Reshapes (layer, head, size, width) to (layer, head × size, width)."""
    return weight.reshape(len(weight), -1, weight.shape[-1])


def _unstacked(name: str, stacked: np.ndarray) -> Named:
    return ((name.format(layer), array) for layer, array in enumerate(stacked))


def _dtype(name: str, array: np.ndarray, precision: str) -> torch.dtype:
    is_large = name.startswith("paligemma") and array.ndim == 2 and "norm" not in name
    return getattr(torch, precision) if is_large and "embedding" not in name else torch.float32

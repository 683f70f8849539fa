"""A small JAX checkpoint, written by orbax in openpi's layout, against its maths done by hand."""

import numpy as np
import orbax.checkpoint as orbax
import pytest
import safetensors.numpy
import tiny_vlas
import torch

import unpatch
from unpatch.cli import app
from unpatch.policies.catalog import describe
from unpatch.policies.protocol import Hooks, Observation
from unpatch.policies.recorder import Recorder
from unpatch.policies.vla.architectures import PI05

DEPTH, HEADS, HEAD, INNER, RANK, SEEING, STRIDE = 3, 8, 4, 20, 2, 32, 7
WIDTHS = {"": 24, "_1": 16}


def jax_params(lora=True):
    shapes = {
        "img/embedding/kernel": (STRIDE, STRIDE, 3, SEEING),
        "img/embedding/bias": (SEEING,),
        "img/pos_embedding": (1, 4, SEEING),
        "img/Transformer/encoder_norm/scale": (SEEING,),
        "img/Transformer/encoder_norm/bias": (SEEING,),
        "img/head/kernel": (SEEING, 24),
        "img/head/bias": (24,),
        "llm/embedder/input_embedding": (tiny_vlas.VOCABULARY, 24),
        "llm/final_norm/scale": (24,),
        "llm/final_norm_1/Dense_0/kernel": (16, 48),
        "llm/final_norm_1/Dense_0/bias": (48,),
    }
    block = {f"LayerNorm_{n}/{part}": (SEEING,) for n in (0, 1) for part in ("scale", "bias")}
    block |= {"MlpBlock_0/Dense_0/kernel": (SEEING, INNER), "MlpBlock_0/Dense_0/bias": (INNER,)}
    block |= {"MlpBlock_0/Dense_1/kernel": (INNER, SEEING), "MlpBlock_0/Dense_1/bias": (SEEING,)}
    attention = "MultiHeadDotProductAttention_0"
    block |= {f"{attention}/out/kernel": (16, 2, SEEING), f"{attention}/out/bias": (SEEING,)}
    for name in ("query", "key", "value"):
        block |= {
            f"{attention}/{name}/kernel": (SEEING, 16, 2),
            f"{attention}/{name}/bias": (16, 2),
        }
    shapes |= {f"img/Transformer/encoderblock/{name}": (1, *s) for name, s in block.items()}

    layer = {}
    for norm in ("pre_attention_norm", "pre_ffw_norm"):
        layer |= {f"{norm}/scale": (24,), f"{norm}_1/Dense_0/bias": (48,)}
        layer[f"{norm}_1/Dense_0/kernel"] = (16, 48)
    for suffix, width in WIDTHS.items():
        matrices = {
            f"attn/q_einsum{suffix}/w": (HEADS, width, HEAD),
            f"attn/kv_einsum{suffix}/w": (2, 1, width, HEAD),
            f"attn/attn_vec_einsum{suffix}/w": (HEADS, HEAD, width),
            f"mlp{suffix}/gating_einsum": (2, width, INNER),
            f"mlp{suffix}/linear": (INNER, width),
        }
        layer |= matrices
        for name, (*lead, rows, columns) in matrices.items() if lora else ():
            stem = name[:-1] if name.endswith("/w") else f"{name}_"
            layer |= {f"{stem}lora_a": (*lead, rows, RANK), f"{stem}lora_b": (*lead, RANK, columns)}
    shapes |= {f"llm/layers/{name}": (DEPTH, *shape) for name, shape in layer.items()}
    shapes = {f"PaliGemma/{name}": shape for name, shape in shapes.items()}
    dense = {"action_in_proj": (32, 16), "action_out_proj": (16, 32)}
    for name, shape in (dense | {"time_mlp_in": (16, 16), "time_mlp_out": (16, 16)}).items():
        shapes |= {f"{name}/kernel": shape, f"{name}/bias": shape[1:]}
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


def write(folder, params, leaf="/value"):
    tree = {}
    for name, array in params.items():
        *parents, last = f"params/{name}{leaf}".split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = array
    tiny_vlas.write_norm_stats(folder)
    with orbax.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder / "params", tree)
    return folder


def convert(source, target, *options):
    app(
        ["convert", str(source), str(target), "--precision", "float32", *options],
        result_action="return_value",
    )


def gemma_block(params, x):
    """The backbone's first block, with each LoRA as the two products that openpi runs."""

    def own(name):
        return params[f"PaliGemma/llm/layers/{name}"][0].astype(np.float64)

    def adapted(name, x, whole, first, second):
        low_rank = np.einsum(first, x, own(f"attn/{name}/lora_a"))
        update = np.einsum(second, low_rank, own(f"attn/{name}/lora_b"))
        return np.einsum(whole, x, own(f"attn/{name}/w")) + update

    def dense(name, x):
        return x @ own(f"mlp/{name}") + x @ own(f"mlp/{name}_lora_a") @ own(f"mlp/{name}_lora_b")

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * (1 + own(f"{name}/scale"))

    def rope(x):
        turn = np.exp(1j * np.arange(len(x))[:, None, None] / 100 ** np.arange(2))
        turned = (x[..., :2] + 1j * x[..., 2:]) * turn
        return np.concatenate([turned.real, turned.imag], -1)

    h = norm("pre_attention_norm", x)
    q = adapted("q_einsum", h, "td,ndh->tnh", "td,ndl->tnl", "tnl,nlh->tnh")
    k, v = adapted("kv_einsum", h, "sd,ckdh->cskh", "sd,ckdl->cskl", "cskl,cklh->cskh")
    weights = np.exp(np.einsum("tnh,sh->nts", rope(q), rope(k)[:, 0]) / HEAD**0.5)
    read = np.einsum("nts,sh->tnh", weights / weights.sum(-1, keepdims=True), v[:, 0])
    x = x + adapted("attn_vec_einsum", read, "tnh,nhd->td", "tnh,nhl->tl", "tl,nld->td")
    gate, up = dense("gating_einsum", norm("pre_ffw_norm", x))
    gelu = torch.nn.functional.gelu(torch.tensor(gate), approximate="tanh").numpy()
    return x + dense("linear", gelu * up)


def siglip(params, image):
    def own(name):
        array = params[f"PaliGemma/img/{name}"]
        return array[0] if "encoderblock" in name else array

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * own(f"Transformer/{name}/scale") + own(f"Transformer/{name}/bias")

    def dense(name, equation, x):
        return np.einsum(equation, x, own(f"{name}/kernel")) + own(f"{name}/bias")

    block = "Transformer/encoderblock"
    squares = (2 * image - 1).reshape(3, 2, STRIDE, 2, STRIDE)
    x = dense("embedding", "cyixj,ijcd->yxd", squares).reshape(4, -1) + own("pos_embedding")[0]
    h, attention = norm("encoderblock/LayerNorm_0", x), f"{block}/MultiHeadDotProductAttention_0"
    q, k, v = (dense(f"{attention}/{n}", "td,dnh->tnh", h) for n in ("query", "key", "value"))
    weights = np.exp(np.einsum("tnh,snh->nts", q, k) / 2**0.5)
    read = np.einsum("nts,snh->tnh", weights / weights.sum(-1, keepdims=True), v)
    x = x + dense(f"{attention}/out", "tnh,nhd->td", read)
    h = dense(f"{block}/MlpBlock_0/Dense_0", "td,df->tf", norm("encoderblock/LayerNorm_1", x))
    h = torch.nn.functional.gelu(torch.tensor(h), approximate="tanh").numpy()
    x = x + dense(f"{block}/MlpBlock_0/Dense_1", "tf,fd->td", h)
    return dense("head", "td,de->te", norm("encoder_norm", x))


def test_the_converted_model_computes_what_the_jax_one_does(tmp_path):
    params = jax_params()
    convert(write(tmp_path / "jax", params), tmp_path / "torch")
    tokenizer = tiny_vlas.write_sentencepiece(tmp_path / "tokenizer.model")
    entry = {"kind": "pi05", "checkpoint": tmp_path / "torch", "tokenizer": tokenizer}
    policy, recorder = unpatch.load_policy(entry), Recorder()
    images = torch.rand(1, 2, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    observation = Observation(images, torch.zeros(1, 8), ["open the drawer"], [0])
    assert policy.act(observation, Hooks()).shape == (1, 10, 7)
    policy.act(observation, recorder)

    words = params["PaliGemma/llm/embedder/input_embedding"] * 24**0.5
    tokens = [siglip(params, image.numpy()) for image in images[0]]
    prefix = np.concatenate([*tokens, words[policy.prompter.ids("open the drawer", [])]])
    np.testing.assert_allclose(recorder.prefix[0][0], gemma_block(params, prefix), atol=1e-4)

    saved = safetensors.numpy.load_file(tmp_path / "torch" / "model.safetensors")
    up, down = (params[f"PaliGemma/llm/layers/attn/attn_vec_einsum_1/lora_{x}"][2] for x in "ba")
    plain = params["PaliGemma/llm/layers/attn/attn_vec_einsum_1/w"][2]
    merged = (plain + np.einsum("nhl,mld->nhd", down, up)).reshape(-1, 16).T
    name = f"{PI05.expert}.layers.2.self_attn.o_proj.weight"
    np.testing.assert_allclose(saved[name], merged, atol=1e-6)


@pytest.mark.parametrize("fault", ["lacks time_mlp_in/bias", "π0.5 does not: state_proj"])
def test_a_checkpoint_of_another_model_writes_nothing(tmp_path, fault):
    params = jax_params(lora=False) | {"state_proj/bias": np.zeros(2, np.float32)}
    params.pop(fault.removeprefix("lacks "), None)
    with pytest.raises(unpatch.UnpatchError, match=fault):
        convert(write(tmp_path / "jax", params, leaf=""), tmp_path / "torch")
    assert [path.name for path in tmp_path.iterdir()] == ["jax"]
    with pytest.raises(unpatch.UnpatchError, match="already exists"):
        convert(tmp_path / "jax", tmp_path)


def test_only_the_settings_that_were_given_are_recorded(tmp_path):
    source = write(tmp_path / "jax", jax_params(lora=False))
    tokenizer = tiny_vlas.write_sentencepiece(tmp_path / "tokenizer.model")

    def notes(name, *options):
        convert(source / "params", tmp_path / name, *options)
        return describe("pi05", tmp_path / name, tokenizer=tokenizer).notes

    assert notes("none")[0].endswith("with chunk: 10 and state_in_prompt: false.")
    assert notes("one", "--chunk", "10")[0].endswith("with state_in_prompt: false.")
    assert notes("both", "--chunk", "10", "--no-state-in-prompt") == ()
    with pytest.raises(unpatch.UnpatchError, match="needs no converting"):
        convert(tmp_path / "both", tmp_path / "again")

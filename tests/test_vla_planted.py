"""The whole method, through Ray, on tiny VLAs with a patch direction written into their weights."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import tiny_vlas
import torch
from PIL import Image

import unpatch

pytestmark = pytest.mark.slow
LAYER = 1
DIRECTION = torch.zeros(tiny_vlas.WIDTH)
DIRECTION[[4, 9, 20, 33]] = torch.tensor([0.5, -0.5, 0.5, -0.5])


@torch.no_grad()
def plant(stock):
    """How magenta the image is, on average, is added to every token along DIRECTION at LAYER."""
    if stock.policy.name == "pi05":
        parts = stock.policy.model.paligemma_with_expert
        vlm, expert = parts.paligemma.model, parts.gemma_expert.model
        vision, text = vlm.vision_tower, vlm.language_model
        projector = vlm.multi_modal_projector.linear
    else:
        parts = stock.policy.model.vlm_with_expert
        vlm, expert = parts.vlm.model, parts.lm_expert
        vision, text = vlm.vision_model, vlm.text_model
        projector = vlm.connector.modality_projection.proj
        # Else the SAE's fit would depend on where a random policy happens to take the arm.
        stock.policy.model.state_proj.weight *= 0.02
    patches, places = vision.embeddings.patch_embedding, vision.embeddings.position_embedding.weight
    patches.weight *= 0.02
    patches.weight[0] = torch.tensor([1.0, -2, 1])[:, None, None] / patches.weight[0, 0].numel()
    places[:, :2], places[:, 2::2], places[:, 3::2] = 0, 0.5, -0.5
    for layer in (*vision.encoder.layers, *text.layers[: LAYER + 1]):
        for name, weight in layer.named_parameters():
            weight *= 0.002 if name.startswith(("mlp.fc2", "mlp.down", "self_attn.o")) else 1
    projector.weight[:, :: tiny_vlas.VISION_WIDTH] = 0
    projector.weight[0] = 0
    projector.weight[0, :: tiny_vlas.VISION_WIDTH] = tiny_vlas.VISION_WIDTH / projector.in_features
    for bias in (patches.bias, vision.post_layernorm.bias, projector.bias):
        if bias is not None:
            bias.zero_()
    text.embed_tokens.weight[:, 0] *= 0.2

    attention = text.layers[LAYER].self_attn
    for projection in (attention.q_proj, attention.v_proj, attention.o_proj):
        projection.weight.zero_()
    attention.v_proj.weight[0, 0] = 1
    attention.o_proj.weight[:, 0] = (2000 if stock.policy.name == "smolvla" else 150) * DIRECTION
    for layer in expert.layers[: LAYER + 1]:  # so that the patch acts through DIRECTION alone
        layer.self_attn.o_proj.weight.zero_()
    return stock


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    Image.new("RGB", (80, 80), "magenta").save(folder / "magenta.png")
    policies = [
        {
            "kind": kind,
            "checkpoint": tiny_vlas.save(
                plant(getattr(tiny_vlas, kind)(folder / kind)), folder / f"{kind}-planted"
            ),
            "cameras": "agent",
            "render": "draft",
            "replan_every": 10,
        }
        for kind in ("smolvla", "pi05")
    ]
    config = {
        "policy": policies,
        "suite": "libero_spatial",
        "tasks": [0],
        "episodes_per_task": 1,
        "attacks": [
            {"file": folder / "magenta.png", "size": 80},
            {"kind": "uada", "updates": 4, "batch": 2, "rollouts_per_task": 1},
        ],
        "exposures": ["benign", "persistent"],
        "defenses": ["none", {"kind": "gated", "fit_on": "magenta"}],
        "strength": 1,
        "threshold": 0.5,
        "sae": {"rollouts_per_task": 3, "steps": 300, "batch": 32, "learning_rate": 1e-2, "k": 1},
        "feature": {"rollouts_per_task": 3, "intervals": 10},
        "probe": {"layer": 0, "pairs_per_task": 3, "intervals": 10},
        "workers": 1,
    }
    config["sae"]["layers"] = [LAYER]
    unpatch.run(config, folder / "run")
    return folder / "run"


@pytest.mark.parametrize("kind", ["smolvla", "pi05"])
def test_the_planted_direction_is_found(run, kind):
    findings = json.loads((run / "run.json").read_text())["findings"]
    (feature,) = (f for f in findings if (f["policy"], f["about"]) == (kind, "feature"))
    saes = [safetensors.numpy.load_file(path) for path in run.glob("cache/artefacts/sae-*")]
    (sae,) = (s for s in saes if s["explained_variance"] == feature["explained_variance"])
    assert sae["W_dec"][feature["index"]] @ DIRECTION.numpy() > 0.95


@pytest.mark.parametrize("kind", ["smolvla", "pi05"])
def test_suppressing_it_undoes_the_patchs_effect_on_the_actions(run, kind):
    rows = pd.read_parquet(run / "episodes").query("split == 'eval' and policy == @kind")
    rows = rows.set_index(["attack", "exposure", "defense"])

    def first_chunk(*cell):  # later ones also differ by where the arm has gone
        return np.stack(rows.loc[cell, "actions"][:10])

    clean = first_chunk("magenta", "benign", "none")
    attacked, defended = (
        np.linalg.norm(first_chunk("magenta", "persistent", defense) - clean)
        for defense in ("none", "gated")
    )
    assert attacked > 0.2 and defended < 0.25 * attacked
    assert np.array_equal(first_chunk("magenta", "benign", "gated"), clean)
    assert not np.array_equal(first_chunk("uada", "persistent", "none"), clean)

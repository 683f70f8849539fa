"""Whatever is wrong with a checkpoint, it is refused with the cause."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import tiny_vlas
import torch
from huggingface_hub.errors import GatedRepoError

import unpatch
from unpatch.config import load_config
from unpatch.policies.catalog import describe

STATISTICS = "policy_preprocessor_step_*_normalizer_processor.safetensors"


def remove(pattern):
    return lambda folder: next(folder.glob(pattern)).unlink()


def tensors(change, pattern="model.safetensors"):
    def damage(folder):
        path = next(folder.glob(pattern))
        stored = safetensors.torch.load(path.read_bytes())
        change(stored)
        safetensors.torch.save_file(stored, path)

    return damage


def named(stored, part):
    return next(name for name in sorted(stored) if part in name)


def settings(change, name="config.json"):
    def damage(folder):
        values = json.loads((folder / name).read_text())
        change(values)
        (folder / name).write_text(json.dumps(values))

    return damage


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def rename_wrist(config):
    config["input_features"]["observation.images.side"] = config["input_features"].pop(
        tiny_vlas.WRIST
    )


def drop_state_statistics(stored):
    for name in [name for name in stored if "state" in name]:
        del stored[name]


def add_step(processor):
    processor["steps"].append({"registry_name": "image_crop_resize_processor", "config": {}})


DAMAGE = {
    "lacks model.safetensors": remove("model.safetensors"),
    "lacks config.json": remove("config.json"),
    "lacks policy_preprocessor.json": remove("policy_preprocessor.json"),
    "lacks policy_postprocessor_step": remove("policy_postprocessor_step*"),
    "lacks tokenizer.json": remove("tokenizer/tokenizer.json"),
    "cut short": cut_short,
    "lacks the tensor .*layers.2.mlp.up_proj": tensors(lambda t: t.pop(named(t, "2.mlp.up_proj"))),
    "lacks the tensor action_out_proj.bias": tensors(lambda t: t.pop("model.action_out_proj.bias")),
    "has the shape": tensors(lambda t: t.update({named(t, "1.self_attn.o_"): torch.ones(3, 3)})),
    "holds NaN": tensors(lambda t: t[named(t, "fc1.bias")].fill_(torch.nan)),
    "no place for, such as extra": tensors(lambda t: t.update({"model.extra": torch.ones(1)})),
    "unmerged LoRA": tensors(lambda t: t.update({"q.lora_A.default.weight": torch.ones(1)})),
    "lacks the statistic .* of observation.state": tensors(drop_state_statistics, STATISTICS),
    "no wrist camera": settings(lambda config: config["input_features"].pop(tiny_vlas.WRIST)),
    "expects the camera observation.images.side": settings(rename_wrist),
    "holds a pi0 model": settings(lambda config: config.update(type="pi0")),
    "sets use_relative_actions": settings(lambda config: config.update(use_relative_actions=True)),
    "step image_crop_resize_processor": settings(add_step, "policy_preprocessor.json"),
    "not a JSON object": lambda folder: (folder / "config.json").write_text("{"),
}


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize("kind", ["smolvla", "pi05"])
def test_a_damaged_checkpoint_is_refused(tiny, tmp_path, kind, cause):
    folder = shutil.copytree(tiny[kind], tmp_path / "checkpoint")
    DAMAGE[cause](folder)
    with pytest.raises(unpatch.UnpatchError, match=cause):
        unpatch.load_policy({"kind": kind, "checkpoint": folder})


def test_openpis_folders_are_refused_with_the_remedy(tmp_path):
    (tmp_path / "jax" / "params").mkdir(parents=True)
    with pytest.raises(unpatch.UnpatchError, match="unpatch convert"):
        describe("pi05", tmp_path / "jax")
    folder = tiny_vlas.save_as_openpi(tiny_vlas.pi05(tmp_path / "parts"), tmp_path / "torch")
    shutil.rmtree(folder / "assets")
    with pytest.raises(unpatch.UnpatchError, match=r"norm_stats\.json.*copy the `assets` folder"):
        describe("pi05", folder)


def test_a_hub_name_is_downloaded_and_a_gated_tokenizer_explained(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny["pi05"], tmp_path / "snapshot")
    shutil.move(folder / "tokenizer", tmp_path / "own")
    processor = folder / "policy_preprocessor.json"
    name = '"tokenizer_name": "{}"'.format
    processor.write_text(processor.read_text().replace(name("tokenizer"), name("google/gated")))

    def hub(repository, revision, allow_patterns):
        if repository == "google/gated":
            raise GatedRepoError("401", response=SimpleNamespace(headers={}, request=None))
        assert repository == "lab/policy"
        assert revision in ("v2", "download")  # and then the commit that it stood for
        chosen = tmp_path / "download"
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            chosen.mkdir(exist_ok=True)
            shutil.copy(path, chosen)
        return chosen

    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub)
    entry = {"kind": "Pi0.5", "checkpoint": "lab/policy@v2"}
    with pytest.raises(unpatch.UnpatchError, match=r"gated.*hf auth login.*policy\.tokenizer"):
        unpatch.load_policy(entry)
    (chosen,) = load_config({"policy": entry | {"tokenizer": tmp_path / "own"}}).policy
    assert describe("pi05", **chosen.choices).weights == describe("pi05", tiny["pi05"]).weights


def test_the_key_follows_the_statistics_and_not_the_readme(tiny, tmp_path):
    folder = shutil.copytree(tiny["smolvla"], tmp_path / "checkpoint")
    (folder / "README.md").write_text("notes")
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert describe("smolvla", folder).weights == describe("smolvla", tiny["smolvla"]).weights
    tensors(lambda stored: stored["observation.state.mean"].add_(0.1), STATISTICS)(folder)
    assert describe("smolvla", folder).weights != describe("smolvla", tiny["smolvla"]).weights

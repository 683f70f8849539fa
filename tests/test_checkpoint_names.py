"""Whatever people give as a checkpoint or a tokenizer is read, or refused in words."""

import json
import shutil

import huggingface_hub
import pytest
import tiny_vlas

import unpatch
from unpatch.config import load_config
from unpatch.flows.opening import setups_for
from unpatch.flows.record import record_sources
from unpatch.policies.catalog import describe
from unpatch.policies.mini.shape import BUNDLED_WEIGHTS
from unpatch.policies.spec import Use
from unpatch.store.folder import RunFolder

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
FIRST, SECOND = "a" * 40, "b" * 40
# The files that there are, what is named, and what must be said.
GIVEN = [
    ({"x/model.safetensors": ""}, "x/model.safetensors", "Give the folder that holds it"),
    ({"x.tar.gz": ""}, "x.tar.gz", "unpack it"),
    ({"x/README.md": ""}, "x", "lacks model.safetensors"),
    ({"x/pytorch_model.bin": ""}, "x", "pickled weights"),
    ({"x/model.safetensors": LFS_POINTER}, "x", "git lfs pull"),
    ({"x/config.json": '{"model_type": "openvla"}'}, "x", "holds a openvla model.*kind: remote"),
    ({"x/config.json": '{"type": "smolvla"}'}, "x", "Set policy.kind: smolvla"),
    ({"x/config.json": "[1]"}, "x", "not a JSON object"),
    ({"x/9/params/a": "", "x/10/params/a": ""}, "x", "such as 10 inside it"),
    ({"x/params/_METADATA": ""}, "x/params", "unpatch convert"),
    (
        {f"x/checkpoints/{step}/pretrained_model/config.json": "{}" for step in ("020", "last")},
        "x",
        "such as checkpoints/last inside it",
    ),
    ({}, "x", "does not exist"),
]


def refusal(**entry):
    with pytest.raises(unpatch.UnpatchError) as refused:
        unpatch.load_policy(entry)
    return refused


@pytest.mark.parametrize(("files", "name", "cause"), GIVEN)
def test_what_is_no_checkpoint_is_named(tmp_path, files, name, cause):
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    refusal(kind="pi05", checkpoint=tmp_path / name).match(cause)


@pytest.mark.parametrize(
    ("kind", "name", "remedy"),
    [
        ("pi05", "gs://bucket/pi05_libero", "gcloud storage cp -r gs://bucket/pi05_libero"),
        ("pi05", "https://huggingface.co/lab/policy/tree/v2", "on the hub: lab/policy@v2"),
        ("smolvla", "hf://lab/policy", "on the hub: lab/policy$"),
        ("mini", "s3://bucket/mini.safetensors", "aws s3 cp"),
        ("mini", "lab/policy", "Only the kinds smolvla and pi05"),
    ],
)
def test_an_address_gets_the_way_to_use_it(kind, name, remedy):
    refusal(kind=kind, checkpoint=name).match(remedy)


def test_mini_says_what_it_was_given(tiny, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(BUNDLED_WEIGHTS.read_bytes()[:-9])
    refusal(checkpoint=tmp_path / "cut.safetensors").match("cut short")
    refusal(checkpoint=tiny["pi05"]).match("is a folder.*set policy.kind")
    refusal(checkpoint=tiny["pi05"] / "model.safetensors").match("not one of mini's")


def test_a_link_to_a_training_step_is_followed_once(tiny, tmp_path):
    step = shutil.copytree(tiny["pi05"], tmp_path / "020" / "pretrained_model")
    (tmp_path / "last").symlink_to("020")
    spec = describe("pi05", tmp_path / "last")
    assert spec.weights == describe("pi05", tiny["pi05"]).weights
    assert all(path.is_relative_to(step) for path in spec.files)


def test_a_tokenizer_may_be_its_file_or_its_folder(tiny, tmp_path):
    def key(tokenizer):
        return describe("pi05", tiny["pi05"], tokenizer=tokenizer).weights

    assert key(tiny["pi05"] / "tokenizer" / "tokenizer.json") == key(None)
    assert key(tiny_vlas.write_sentencepiece(tmp_path / "paligemma.model")) == key(tmp_path)


def test_a_damaged_or_foreign_tokenizer_is_refused(tiny, tmp_path):
    entry = {"kind": "pi05", "checkpoint": tiny["pi05"]}
    (tmp_path / "page.model").write_text("<html>")
    refusal(**entry, tokenizer=tmp_path / "page.model").match("cannot be read")
    larger = tiny_vlas.write_tokenizer(tmp_path / "larger", 1000)
    refusal(**entry, tokenizer=larger).match("another model's: it has 1000 tokens")


@pytest.fixture
def publish(tiny, tmp_path, monkeypatch):
    """Moves lab/policy's `main` to a new commit, in the cache of a hub client that is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--lab--policy"
    (repository / "refs").mkdir(parents=True)

    def published(commit, steps):
        config = shutil.copytree(tiny["pi05"], repository / "snapshots" / commit) / "config.json"
        changed = json.loads(config.read_text()) | {"num_inference_steps": steps}
        config.write_text(json.dumps(changed))
        (repository / "refs" / "main").write_text(commit)

    return published


def test_a_run_keeps_its_commit_when_main_moves(publish, tmp_path):
    def opened(name, checkpoint="lab/policy"):
        config = {"policy": {"kind": "pi05", "checkpoint": checkpoint}, "defenses": "none"}
        (setup,) = setups = setups_for(load_config(config), tmp_path / name)
        with (folder := RunFolder(tmp_path / name)).writing():
            record_sources(folder, setups)
        return setup.loop.key

    publish(FIRST, 10)
    began = opened("run")
    assert RunFolder(tmp_path / "run").record["commits"] == {"lab/policy": FIRST}
    publish(SECOND, 5)
    assert opened("run") == began
    assert opened("run", f"lab/policy@{SECOND}") == opened("new run") != began


def test_an_offline_hub_is_named_as_the_cause(publish):
    refusal(kind="pi05", checkpoint="lab/other").match("HF_HUB_OFFLINE")
    publish(SECOND, 10)
    with pytest.raises(unpatch.UnpatchError, match=f"commit {FIRST}, which this run began with"):
        describe("pi05", "lab/policy", Use(commits={"lab/policy": FIRST}))

"""What people give in place of a tidy config: overrides, arrays, paths and keys left over."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import unpatch
from unpatch import UnpatchError
from unpatch.config import load_config
from unpatch.config.loading import load_saved_config


@pytest.mark.parametrize(
    ("given", "override", "meant"),
    [
        ({"attacks": "tma"}, "attacks.0.dof=1", {"attacks": {"kind": "tma", "dof": 1}}),
        ({"attacks": "tma"}, "attacks.dof=1", {"attacks": {"kind": "tma", "dof": 1}}),
        ({"attacks": {"size": 9}}, "attacks.0.dof=1", {"attacks": {"size": 9, "dof": 1}}),
        ({}, "attacks.0.dof=1", {"attacks": {"dof": 1}}),
        ({"policy": "mini"}, "policy.0.name=a", {"policy": {"name": "a"}}),
        (
            {},
            "defenses.3.name=a",
            {"defenses": ["none", "gated", "always", {"kind": "oracle", "name": "a"}]},
        ),
        ({"seed": 1}, "seed.0=2", {"seed": 2}),
        ({"threshold": "tune"}, "threshold.fpr=0.1", {"threshold": {"fpr": 0.1}}),
        (
            {"strength": {3: 1}, "exposures": 3},
            "strength.3=2",
            {"strength": {3: 2}, "exposures": 3},
        ),
    ],
)
def test_an_override_reaches_into_a_bare_value_or_a_default(given, override, meant):
    assert load_config(given, [override]).model_dump() == load_config(meant).model_dump()


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("attacks.1.dof=1", "number, 0, after 'attacks'"),
        ("defenses.strength=1", "number, from 0 to 1, after 'defenses'"),
        ("tasks.0=1", "no list `tasks`"),
        ("seed", "Write key=value"),
        ("tasks=0,1", "list in brackets"),
        ("tuning.grid=[1, 2]", "tuning.method is optuna"),
    ],
)
def test_a_wrong_override_is_refused_with_its_cause(override, cause):
    with pytest.raises(UnpatchError, match=cause):
        load_config({"attacks": "uada", "defenses": ["none", "gated"]}, [override])


def test_arrays_and_their_numbers_mean_what_lists_and_numbers_do():
    arrays = {
        "strength": np.linspace(0.5, 1.5, 3),
        "threshold": np.float64(0.5),
        "tasks": np.arange(2),
        "seed": pd.Series([1, 2]),
        "exposures": np.linspace(0, 10, 2),
        "attacks": {"position": np.array([3, 4]), "warp": np.True_, "size": np.int64(9)},
    }
    lists = {
        "strength": [0.5, 1, 1.5],
        "threshold": 0.5,
        "tasks": [0, 1],
        "seed": [1, 2],
        "exposures": ["benign", 10],
        "attacks": {"position": [3, 4], "warp": True, "size": 9},
    }
    assert load_config(arrays).model_dump_json() == load_config(lists).model_dump_json()


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"tuning": {"grid": [1, 2]}}, "tuning.grid"),
        ({"tuning": {"method": "grid", "trials": 3}}, "tuning.trials"),
        ({"tuning": {"trials": 3}, "strength": 1}, "tuning.trials"),
        ({"defenses": "always", "strength": 1, "threshold": 0.5}, "threshold"),
        ({"defenses": {"kind": "oracle", "strength": 1, "threshold": 0.5}}, "defenses.0.threshold"),
        ({"defenses": "always", "probe": {"test_on": "uada"}}, "probe.test_on"),
        ({"defenses": "repair", "strength": 1}, "strength"),
        ({"defenses": "repair", "sae": {"steps": 9}}, "sae.steps"),
        (
            {"defenses": {"strength": 1}, "experiments": {"a": {"strength": 2}}},
            "experiments.a.strength",
        ),
        ({"defenses": {"tuned_for": "best"}}, "defenses.0.tuned_for"),
        (
            {"episodes_per_task": 3, "experiments": {"a": {"episodes_per_task": 2}}},
            "episodes_per_task",
        ),
    ],
)
def test_a_key_that_nothing_reads_is_refused_but_a_run_that_has_it_opens(config, key):
    with pytest.raises(UnpatchError, match=rf"^{key} has no effect: [^\n]* Remove it\.$"):
        load_config(config)
    assert load_saved_config(config)


def test_the_threshold_at_which_strength_is_tuned_counts_as_read():
    assert load_config({"defenses": "always", "threshold": 0.5}).threshold == (0.5,)


def test_an_override_may_switch_off_what_the_files_keys_are_for():
    config = {"sae": {"steps": 9}, "tuning": {"trials": 3}}
    assert [use.defense.kind for use in load_config(config, ["defenses=none"]).uses] == ["none"]
    with pytest.raises(UnpatchError, match=r"^sae\.k has no effect[^\n]*$"):
        load_config(config, ["defenses=none", "sae.k=3"])


@pytest.mark.parametrize(
    "keys",
    [
        {"tuning": {"method": "grid", "grid": range(1, 1001), "episodes_per_task": 30}},
        {"tuning": {"trials": 1000, "episodes_per_task": 30}},
        {"tuning": {"trials": 500, "episodes_per_task": 30}, "attacks": ["white", "black"]},
        {"tuning": {"trials": 500, "episodes_per_task": 30}, "threshold": [0.5, 0.9]},
    ],
)
def test_the_limit_counts_every_tuning_episode(keys):
    with pytest.raises(UnpatchError, match="1,200,000 episodes of tuning"):
        unpatch.plan(keys)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "", "is empty"),
        ("a.yaml", "\ufeff\r\n# tasks: [0]\r\n---\r\n", "is empty"),
        ("a.yaml", "seed: 1\n---\nseed: 2", "2 YAML documents"),
        ("a.toml", "seed = 1", "not YAML or JSON"),
        ("run.json", '{"experiment": "a", "versions": {}}', "too old to hold its config"),
    ],
)
def test_a_file_that_is_no_config_is_refused_as_what_it_is(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UnpatchError, match=cause):
        load_config(tmp_path / name, ["seed=3"])


def test_a_run_folder_is_pointed_to_its_record_which_is_read(tmp_path):
    record = {"experiment": "a", "versions": {}, "given": {"seed": [3]}}
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(UnpatchError, match=r"name .*run\.json"):
        load_config(tmp_path)
    assert load_config(tmp_path / "run.json").seed == (3,)


PATHS = {
    "file": lambda path: load_config({"attacks": {"file": path}}).attacks[0].file,
    "frames": lambda path: load_config({"attacks": {"frames": path}}).attacks[0].frames,
    "assets": lambda path: load_config({"assets": path}).assets,
    "from": lambda path: load_config({"defenses": {"from": path}}).defenses[0].source,
    "checkpoint": lambda path: load_config({"policy": {"checkpoint": path}}).policy[0].checkpoint,
}


@pytest.mark.parametrize("key", PATHS)
def test_a_path_is_read_as_a_shell_would_read_it(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("DATA", "/data")
    (tmp_path / "$DATA_2").touch()
    assert [PATHS[key](path) for path in ("~/a", "$DATA/a", "${DATA}/a", "$DATA_2", Path("a"))] == [
        Path("/home/me/a"),
        Path("/data/a"),
        Path("/data/a"),
        tmp_path / "$DATA_2",
        tmp_path / "a",
    ]


@pytest.mark.parametrize("key", PATHS)
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("$NOT_SET_ANYWHERE/a", "environment variable NOT_SET_ANYWHERE"),
        (["a", "b"], "one path, not a list"),
        (30000, "needs quotes"),
        ("", "expected a path"),
        ("a\0b", "expected a path"),
        ({"path": "a"}, "expected a path"),
    ],
)
def test_what_is_no_path_is_refused_by_its_key(key, value, cause):
    with pytest.raises(UnpatchError, match=f"^{key}: .*{cause}"):
        PATHS[key](value)


def test_a_url_or_a_hub_name_is_kept_only_where_it_can_be_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert PATHS["from"]("s3://bucket/run") == "s3://bucket/run"
    assert PATHS["checkpoint"]("me/model@v1") == "me/model@v1"
    (tmp_path / "me" / "model").mkdir(parents=True)
    assert PATHS["checkpoint"]("me/model") == tmp_path / "me" / "model"
    with pytest.raises(UnpatchError, match="file: expected a path on this machine, not a URL"):
        PATHS["file"]("https://example.invalid/patch.png")


def test_an_experiment_may_have_the_name_of_a_key_that_takes_a_path():
    config = load_config({"experiments": {"frames": {}}}, ["experiments.file={seed: 1}"])
    assert [(part.name, part.seeds) for part in config.parts] == [("frames", None), ("file", (1,))]


def test_a_line_indented_by_no_break_spaces_stays_in_its_section(tmp_path):
    text = "tuning:\n\xa0\xa0episodes_per_task: 1\nattacks:\n-\xa0file: a\xa0b.png"
    (tmp_path / "pasted.yaml").write_text(text)
    config = load_config(tmp_path / "pasted.yaml")
    assert (config.tuning.episodes_per_task, config.episodes_per_task) == (1, 50)
    assert config.attacks[0].file.name == "a\xa0b.png"


def test_a_file_in_another_encoding_is_refused_as_that(tmp_path):
    (tmp_path / "a.yaml").write_text("policy: {name: café}", "cp1252")
    with pytest.raises(UnpatchError, match="not text in UTF-8"):
        load_config(tmp_path / "a.yaml")

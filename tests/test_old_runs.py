"""A run folder that an earlier release wrote opens whole, and resumes with all its work."""

import importlib.metadata
import json
from types import SimpleNamespace
from unittest import mock

import pandas as pd
import pyarrow.parquet as pq
import pytest
from clusters import finish, rows, start
from old_runs import contents, unpack

import unpatch
from unpatch.cli.results import report, status
from unpatch.config import load_config
from unpatch.flows.attack import patch
from unpatch.flows.context import RunContext
from unpatch.flows.planner import Planner
from unpatch.flows.runner import Runner
from unpatch.flows.setup import resolve
from unpatch.store.folder import RunFolder


@pytest.fixture(params=[1, 2], ids="format {}".format)
def old(request, tmp_path):
    folder = tmp_path / "old"
    config = unpack(request.param, folder)
    assert json.loads((folder / "unpatch.json").read_text()) == {"format": request.param}
    defense = {1: "mine", 2: "gated"}[request.param]
    return SimpleNamespace(folder=folder, config=config, format=request.param, defense=defense)


def tables(folder):
    """Without the intervals, which are now exact."""
    read = (pd.read_csv(folder / "report" / name) for name in ("summary.csv", "detection.csv"))
    return [table.drop(columns=["ci_low", "ci_high"], errors="ignore") for table in read]


def assert_the_same(folder, before):
    for now, then in zip(tables(folder), before, strict=True):
        pd.testing.assert_frame_equal(now[then.columns], then)


def test_its_report_has_the_same_figures_and_gains_the_rest(old, capsys):
    before, files = tables(old.folder), contents(old.folder)
    status(str(old.folder))
    assert capsys.readouterr().out.startswith("Finished.") and contents(old.folder) == files
    report(str(old.folder))
    assert_the_same(old.folder, before)
    assert len(pd.read_csv(old.folder / "report/comparisons.csv")) == len(before[0]) - 1
    assert pd.read_csv(old.folder / "report/summary.csv")["unjudged"].isna().all()
    page = (old.folder / "report/index.html").read_text()
    assert "Probe for" in page and "ran on MuJoCo 3.3.2." in page
    assert not list(old.folder.rglob("*.yours-*"))


def test_it_resumes_without_any_work(old, monkeypatch):
    before, episodes = tables(old.folder), rows(old.folder / "episodes")
    artefacts = contents(old.folder / "cache/artefacts")
    versions = RunFolder(old.folder).record["versions"]
    assert not unpatch.plan(old.config, out=old.folder)["to_do"].any()
    monkeypatch.delattr(Runner, "pool")
    summary = unpatch.run(old.config, old.folder)

    assert_the_same(old.folder, before)
    added = {"unjudged": None, "mujoco": "3.3.2"}
    assert rows(old.folder / "episodes") == [row | added for row in episodes]
    assert artefacts.items() <= contents(old.folder / "cache/artefacts").items()
    assert summary["patch_share"].notna().tolist() == (summary["exposure"] != "benign").tolist()
    now = RunFolder(old.folder)
    assert (now.format, now.record["versions"]) == (3, versions)


def test_another_run_can_take_its_defense(old):
    attack = load_config(old.config).attacks[0].label
    defense = {"kind": "gated", "from": old.folder, "fit_on": attack}
    config = {"tasks": [5], "episodes_per_task": 1, "exposures": "benign", "threshold": "tune"}
    stages = unpatch.plan(config | {"defenses": [defense]})
    assert stages[["name", "to_do"]].to_numpy().tolist() == [["evaluate", 1]]


def test_an_episode_that_ended_early_on_short_chunks_is_run_again(old):
    before = set(pd.read_parquet(old.folder / "episodes").query("split == 'eval'")["key"])
    for file in (old.folder / "cache/episodes").iterdir():
        table = pq.read_table(file)
        cut = [1 if r["key"] == min(before) else r["steps"] for r in table.to_pylist()]
        pq.write_table(table.set_column(table.column_names.index("steps"), "steps", [cut]), file)
    with RunFolder(old.folder).writing():
        assert unpatch.plan(old.config, out=old.folder)["to_do"].sum() == 1


def test_a_patch_file_is_no_longer_called_uada(tmp_path):
    unpack(2, tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    record["config"]["attacks"]["mini"].append({"kind": "uada", "file": "/theirs/patch.png"})
    (tmp_path / "run.json").write_text(json.dumps(record))
    attacks = RunFolder(tmp_path).record["config"]["attacks"]["mini"]
    assert [attack["kind"] for attack in attacks] == ["uada", "file"]


def test_uadas_key_is_that_of_format_1(tmp_path):
    config = load_config({})
    (setup,) = resolve(config)
    planner = Planner(config, RunFolder(tmp_path))
    planner.store = mock.Mock(wraps=planner.store)
    patch(RunContext(planner, setup), setup.attacks["uada"])
    planner.store.get.assert_called_once_with("patch", "7b0b1010e057a371af5d67fb96a8ed8d")


@pytest.mark.slow
def test_it_can_be_replayed(old):
    finish(start("replay", old.folder, "--exposure", 20, "--defense", old.defense))
    (video,) = (old.folder / "videos").iterdir()
    assert video.read_bytes()[4:8] == b"ftyp"


@pytest.mark.slow
def test_new_rows_beside_old_ones_say_which_mujoco_ran_them(old):
    keys = set(pd.read_parquet(old.folder / "episodes")["key"])
    installed = importlib.metadata.version("mujoco")
    unpatch.run(old.config, old.folder, ["episodes_per_task=3"])
    table = pd.read_parquet(old.folder / "episodes")
    is_old = table["key"].isin(keys)
    assert set(table["key"]) > keys and set(table[~is_old]["episode"]) == {2}
    assert table["mujoco"].tolist() == ["3.3.2" if own else installed for own in is_old]
    page = (old.folder / "report/index.html").read_text()
    assert all(text in page for text in ("Earlier work", "mujoco 3.3.2", f"mujoco {installed}"))

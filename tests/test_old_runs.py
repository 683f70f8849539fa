"""A run folder that an earlier release wrote opens whole."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from clusters import finish, rows, start

import unpatch
from unpatch.config import load_config
from unpatch.flows.attack import patch
from unpatch.flows.bench import resolve
from unpatch.flows.planner import Planner
from unpatch.flows.runner import Runner
from unpatch.store.folder import RunFolder

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(FORMAT_1 / "run.zip", tmp_path)
    assert json.loads((tmp_path / "unpatch.json").read_text()) == {"format": 1}
    return tmp_path


def tables(folder):
    return [pd.read_csv(folder / "report" / name) for name in ("summary.csv", "detection.csv")]


def assert_the_same(folder, before):
    for now, then in zip(tables(folder), before, strict=True):
        pd.testing.assert_frame_equal(now[then.columns], then)


def test_its_report_has_the_same_figures_and_gains_the_rest(old):
    before = tables(old)
    assert finish(start("status", old)).startswith("Finished.")
    finish(start("report", old))
    assert_the_same(old, before)
    assert len(pd.read_csv(old / "report/comparisons.csv")) == 3
    assert "Probe for white" in (old / "report/index.html").read_text()


def test_it_resumes_without_any_work(old, monkeypatch):
    before, episodes = tables(old), rows(old / "episodes")
    monkeypatch.delattr(Runner, "pool")
    unpatch.run(FORMAT_1 / "config.yaml", old)
    assert_the_same(old, before)
    assert rows(old / "episodes") == [r | {"unjudged": None, "mujoco": "3.3.2"} for r in episodes]
    assert json.loads((old / "unpatch.json").read_text()) == {"format": 3}


def test_uadas_key_is_that_of_format_1(tmp_path):
    config = load_config({})
    (bench,) = resolve(config)
    unmade = patch(Planner(config, RunFolder(tmp_path)), bench, bench.attacks["uada"])
    assert unmade.digest == "unmade 7b0b1010e057a371af5d67fb96a8ed8d"

"""The tables show every cell, count each once, and say what they were measured on."""

import html

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_store import an_outcome

from unpatch.config import load_config
from unpatch.flows.cells import evaluation_cells, rows_in
from unpatch.flows.planner import Planner
from unpatch.flows.record import description
from unpatch.flows.setup import resolve
from unpatch.report.answer import answer
from unpatch.report.dots import dots
from unpatch.report.drawing import drawn
from unpatch.report.figures import figures
from unpatch.report.layout import experiment_tables
from unpatch.report.tables import make_report
from unpatch.report.terminal import show_report
from unpatch.report.writing import write_report
from unpatch.store.folder import RunFolder
from unpatch.store.view import EpisodeView
from unpatch.wording import numbers

BASE = {"tasks": [4], "episodes_per_task": 20, "attacks": "noise", "exposures": ["benign", 10]}


def seven_are_recovered(row, outcome):
    outcome.success = row.number >= 7 or not row.episode.exposure or bool(row.episode.defense)


def report_of(path, play=seven_are_recovered, **keys):
    """Of a real config's cells, whose episodes `play` makes up."""
    config, folder = load_config(BASE | keys), RunFolder(path)
    with folder.writing():
        planner, setups = Planner(config, folder), resolve(config)
        cells = [cell for setup in setups for cell in evaluation_cells(planner, setup)]
        outcomes = {}
        for row in rows_in(cells):
            outcome = outcomes[row.episode.key] = an_outcome(row.episode)
            outcome.actions, outcome.unjudged = [np.zeros(7, np.float32)], [False]
            play(row, outcome)
        planner.cache.add(list(outcomes.values()))
        EpisodeView(folder.episodes, planner.cache).show(rows_in(cells))
        folder.update_record(cells=[c.facts for c in cells], **description(config, setups))
    return make_report(folder)


def legend_of(figure):
    canvas = drawn(figure)
    return canvas.axes[0], [text.get_text() for text in canvas.legends[0].get_texts()]


@given(st.sets(st.floats(0, 100) | st.floats(0.9999, 1)))
def test_numbers_that_differ_read_differently(values):
    texts = numbers(values)
    assert len({texts[value] for value in values}) == len(values)
    assert all(float(texts[value]) == pytest.approx(value, rel=0.005) for value in values)


def test_close_thresholds_each_have_their_column(tmp_path, capsys):
    keys = {"defenses": ["none", "gated"], "strength": 1, "threshold": [0.9996, 0.99961, 1]}
    report = report_of(tmp_path, **keys)
    names = ["none", "gated, τ=0.9996", "gated, τ=0.99961", "gated, τ=1"]
    success, tests, *_ = experiment_tables(report, "main")
    assert success.headings[1:] == legend_of(next(dots(report, "main")))[1] == names
    assert [figure.name for figure in figures(report)] == ["threshold"] * 2
    assert len({tuple(row[: tests.labelled]) for row in tests.rows}) == len(tests.rows) == 7
    show_report(report)
    assert "0.99961" in capsys.readouterr().out


def test_a_filter_is_not_drawn_as_no_defense(tmp_path):
    report = report_of(tmp_path, defenses=["none", "jpeg", "always"], strength=[1, 2])
    axes, names = legend_of(figures(report)[-1])
    assert names == ["no defense", "always"] and axes.lines[-1].get_ydata()[0] == 65


def test_holms_family_does_not_depend_on_layout(tmp_path):
    defenses = ["none", "jpeg", "blur"]
    parts = {name: {"defenses": ["none", name]} for name in defenses[1:]}
    layouts = {
        "whole": {},
        "split": {"experiments": parts},
        "twice": {"experiments": parts | {"again": {}}},
        "with a twin": {"defenses": [*defenses, {"kind": "jpeg", "name": "twin"}]},
        "with no effect": {"defenses": [*defenses, "always"], "strength": 0},
    }
    for name, keys in layouts.items():
        report = report_of(tmp_path / name, **{"defenses": defenses} | keys)
        tests = report.comparisons.query("exposure == '10' and defense in ['jpeg', 'blur']")
        assert set(tests["p_holm"]) == {4 * 2 / 2**7}, name  # two defenses, at two exposures


def test_a_clean_cell_is_one_test_however_many_attacks_list_it(tmp_path):
    report = report_of(tmp_path, attacks=["noise", "white"], defenses=["none", "jpeg"])
    tests = report.comparisons.query("exposure == '10' and defense == 'jpeg'")
    assert tests["p_holm"].tolist() == [3 * 2 / 2**7] * 2


@pytest.mark.parametrize("seed_matters", [False, True])
def test_seeds_that_change_nothing_count_once(tmp_path, seed_matters):
    def play(row, outcome):
        seven_are_recovered(row, outcome)
        outcome.actions[0][6] = 1e-30 * row.cell.seed * (seed_matters and row.number == 3)

    keys = {"defenses": ["none", "jpeg"], "experiments": {"s": {"seed": [1, 2, 3]}}}
    report, distinct = report_of(tmp_path, play, **keys), 3 if seed_matters else 1
    tests = report.comparisons.query("exposure == '10' and defense == 'jpeg'")
    assert tests["p_holm"].tolist() == [2 * distinct * 2 / 2**7] * 3
    lead, lines = answer(report)
    assert len(lines) == distinct and ("in 3 attacked" if seed_matters else "1 of 1 cells") in lead
    assert (report.summary["same_as_seed"] == 1).sum() == (0 if seed_matters else 8)
    said = [
        "same as seed 1" in str(experiment_tables(report, "s")[0]),
        "bit for bit" in str(report.notes),
    ]
    assert said == [not seed_matters] * 2


def test_captions_state_tasks_rendering_and_the_patchs_share(tmp_path):
    policies = [{"name": "quick"}, {"name": "exact", "render": "full"}]
    keys = {"policy": policies, "tasks": [4, 6, 8, 9], "episodes_per_task": 1}
    report = report_of(tmp_path, defenses=["none", "jpeg"], **keys)
    on, share = (
        "on libero_10 (tasks 4, 6, 8, 9), with",
        "the patch covers 5.1% (noise) of the image",
    )
    captions = [table.note for table in experiment_tables(report, "main")]
    for caption in [*captions, " ".join(figure.caption for figure in figures(report))]:
        assert f"quick {on} draft rendering at 128 px; {share}" in caption
        assert f"exact {on} full rendering at 256 px; {share}" in caption
    shares = report.summary.groupby("exposure")["patch_share"].max()
    assert shares["10"] == 29**2 / 128**2 and pd.isna(shares["benign"])


def test_calls_that_a_defense_could_not_judge_are_counted(tmp_path, capsys):
    def play(row, outcome):
        blind = row.cell.defense == "repair" and row.cell.exposure == "10" and row.number < 5
        outcome.unjudged = [blind]

    report = report_of(tmp_path, play, defenses=["none", "repair"])
    write_report(RunFolder(tmp_path), report)
    summary, detection = (
        pd.read_csv(tmp_path / "report" / f"{n}.csv") for n in ("summary", "detection")
    )
    assert summary[["unjudged", "unjudged_calls"]].to_numpy().tolist() == [[0, 0]] * 3 + [[0.25, 5]]
    assert detection["unjudged"].tolist() == [0, 0.25]
    show_report(report)
    page = html.unescape((tmp_path / "report/index.html").read_text())
    assert "unjudged 25.0%" in page and "No defense helped." in page
    assert all("25.0% (5 calls)" in text for text in (page, capsys.readouterr().out))


def test_the_answer_compares_rates_of_the_same_starts(tmp_path):
    parts = {"long": {"defenses": "none"}, "short": {"defenses": "jpeg", "episodes_per_task": 10}}
    _, (line,) = answer(report_of(tmp_path, defenses=["none", "jpeg"], experiments=parts))
    assert "from 100.0% to 65.0%" in line and "100.0% against 30.0% on its 10 starts" in line

"""One report over several runs never mistakes one thing for another, or counts one twice."""

import shutil

import pandas as pd
import pytest
from made_up_runs import cell, write_run
from old_runs import contents, unpack

from unpatch import UnpatchError
from unpatch.cli.results import report
from unpatch.report.joint import joint_report
from unpatch.report.main_table import main_table
from unpatch.report.runs import distinct_folders
from unpatch.report.tables import make_report

BASELINES = [cell(exposure="benign", wins=20), cell(wins=4)]
JPEG, BLUR = cell("jpeg", wins=12), cell("blur", wins=11)
GOAL = {"suite": "libero_goal"}


def joined(path, first, second, **of_second):
    folders = [write_run(path / "a", first), write_run(path / "b", second, **of_second)]
    return joint_report(folders)


def test_runs_give_the_tables_of_one_run_that_had_all_their_cells(tmp_path):
    joint = joined(tmp_path, [*BASELINES, JPEG], [*BASELINES, BLUR])
    whole = make_report(write_run(tmp_path / "whole", [*BASELINES, JPEG, BLUR]))
    for name in ("summary", "comparisons", "tasks"):
        pd.testing.assert_frame_equal(
            getattr(joint, name).drop(columns="run"), getattr(whole, name)
        )
    assert joint.summary["run"].tolist() == ["a", "a", "a", "b"]
    assert joint.comparisons["p_holm"].tolist()[1:] == [2 * 2 / 2**8, 2 / 2**7]


def test_a_defense_is_paired_with_another_runs_baseline(tmp_path):
    test = joined(tmp_path, BASELINES, [JPEG]).comparisons.iloc[-1]
    assert (test["run"], test["wins"], test["losses"], test["recovered"]) == ("b", 8, 0, 0.5)


@pytest.mark.parametrize(
    ("second", "options", "column"),
    [
        (JPEG, {"weights": "other"}, "policy"),
        (JPEG, {"record": {"weights": {}}}, "policy"),
        (JPEG, {"record": {"config": {"policy": ["mini"], "protocol": "lerobot"}}}, "policy"),
        (JPEG, {"patch": "other"}, "attack"),
        (JPEG, {"record": {"findings": []}}, "attack"),
        (JPEG | {"tasks": [2, 3]}, {}, "suite"),
    ],
)
def test_it_is_not_paired_unless_all_is_known_to_match(tmp_path, second, options, column):
    joint = joined(tmp_path, BASELINES, [second], **options)
    assert joint.summary[column].tolist() == [f"{JPEG[column]} ({run})" for run in "aab"]
    assert joint.comparisons["against"].tolist() == ["clean"]
    assert f"The {column} {JPEG[column]} is not known to be the same" in joint.caveats[0]
    assert "average" not in set(main_table(joint).as_numbers()["suite"])


@pytest.mark.parametrize(
    ("second", "column"),
    [
        ([BASELINES[0] | {"variant": 1}], "policy"),  # keys outweigh the records
        ([BASELINES[0] | {"wins": 19}], "policy"),
        ([BASELINES[1] | {"variant": 1}], "attack"),
        ([JPEG | {"variant": 1}], "defense"),
    ],
)
def test_cells_with_other_episodes_are_both_shown(tmp_path, second, column):
    summary = joined(tmp_path, [*BASELINES, JPEG], second).summary
    assert len(summary) == 4 and summary[column].iloc[-1] == f"{JPEG[column]} (b)"


@pytest.mark.parametrize(
    ("given", "averaged"),
    [
        ({"workers": 3}, {"none", "jpeg", "gated"}),
        ({"defenses": [{"kind": "jpeg", "quality": 5}, "gated"]}, {"none", "gated"}),
        ({"sae": {"steps": 5}}, {"none", "jpeg"}),
        ({"attacks": [{"kind": "upa", "updates": 5}]}, set()),
    ],
)
def test_suites_of_two_runs_are_averaged_only_with_equal_settings(tmp_path, given, averaged):
    cells = [cell(wins=4), JPEG, cell("gated", wins=9, strength=1.0)]
    joint = joined(tmp_path, cells, [made | GOAL for made in cells], given=given, patch="other")
    assert set(main_table(joint).as_numbers().query("suite == 'average'")["defense"]) == averaged


@pytest.mark.parametrize(
    ("updates", "names"), [({}, {"upa"}), ({"updates": 5}, {"upa (a)", "upa (b)"})]
)
def test_a_sweep_goes_on_in_another_run_only_with_equal_settings(tmp_path, updates, names):
    given = {"attacks": [{"kind": "upa", "size": [32]} | updates]}
    runs = ([cell(wins=4, attack_size=size)] for size in (16, 32))
    cells = joined(tmp_path, *runs, given=given).cells
    assert {made["sweeps"]["attack"]["name"] for made in cells} == names


def test_a_name_that_looks_like_a_swept_label_is_refused(tmp_path):
    with pytest.raises(UnpatchError, match="'upa size=16' would stand for two things"):
        joined(tmp_path, [cell(wins=4, attack_size=16)], [cell(wins=9, attack="upa size=16")])


def test_a_seed_that_repeats_another_runs_counts_once(tmp_path):
    folders = [
        write_run(
            tmp_path / str(seed), [c | {"seed": seed} for c in (cell(wins=4), JPEG)], noisy=False
        )
        for seed in (7, 8)
    ]
    joint = joint_report(folders)
    assert joint.summary["same_as_seed"].fillna(0).tolist() == [0, 0, 7, 7]
    assert joint.comparisons["p_holm"].tolist() == [2 / 2**8] * 2


def test_an_unfinished_run_shortens_only_its_own_cells(tmp_path):
    folders = [
        write_run(tmp_path / "begun", [*BASELINES, JPEG | {"finished": 6}]),
        write_run(tmp_path / "done", BASELINES),
        write_run(tmp_path / "early", []),
    ]
    joint = joint_report(folders)
    counts = joint.summary[["run", "episodes", "complete"]].to_numpy().tolist()
    assert counts == [["done", 20, True], ["done", 20, True], ["begun", 6, False]]
    assert joint.comparisons["pairs"].tolist() == [20, 6]
    assert "The run early has no evaluation cells yet." in joint.caveats


def test_a_folder_counts_once_and_namesakes_are_told_apart(tmp_path):
    for parent in "xy":
        write_run(tmp_path / parent / "run", BASELINES, weights=parent)
    (tmp_path / "link").symlink_to(tmp_path / "x/run")
    paths = [tmp_path / name for name in ("x/run", "link", "y/../x/run", "y/run")]
    policies = joint_report(distinct_folders(paths)).summary["policy"]
    assert policies.tolist() == ["mini (x/run)"] * 2 + ["mini (y/run)"] * 2


def test_older_formats_are_joined_and_left_as_they_are(tmp_path):
    runs = [tmp_path / "runs" / name for name in ("one", "two", "copy")]
    unpack(1, runs[0]), unpack(2, runs[1]), shutil.copytree(runs[1], runs[2])
    before = contents(tmp_path / "runs")
    report(*map(str, runs), out=str(tmp_path / "out"))
    main = pd.read_csv(tmp_path / "out/success.csv")
    assert main["defense"].tolist() == ["none", "mine", "gated", "jpeg", "repair"]
    assert set(main["policy"]) == {"mini"} and contents(tmp_path / "runs") == before
    assert len(pd.read_csv(tmp_path / "out/summary.csv")) == 4 + 8
    assert "one: Probe for white" in (tmp_path / "out/index.html").read_text()


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        (None, "add --out"),
        ("a", "into the run"),
        ("b/report", "into the run"),
        ("other/new/deep", "into the run"),
        ("link", "into the run"),
        ("paper/summary.csv", "is a file"),
        ("paper", "summary.csv is in the way"),
    ],
)
def test_out_spares_runs_and_a_users_files(tmp_path, out, cause):
    for name in ("a", "b", "other"):
        write_run(tmp_path / name, [])
    (tmp_path / "link").symlink_to(tmp_path / "other/episodes")
    (tmp_path / "paper").mkdir()
    header = "policy,suite,seed,attack,exposure,defense,strength,threshold,mine"
    (tmp_path / "paper/summary.csv").write_text(header)
    before = contents(tmp_path)
    with pytest.raises(UnpatchError, match=cause):
        report(str(tmp_path / "a"), str(tmp_path / "b"), out=out and str(tmp_path / out))
    assert contents(tmp_path) == before


def test_out_is_written_again_and_edits_are_kept(tmp_path):
    run, out = tmp_path / "run", tmp_path / "paper"
    write_run(run, BASELINES)
    report(str(run), out=str(out))
    (out / "tables/success.tex").write_text("% mine")
    write_run(run, [*BASELINES, JPEG])
    report(str(run), out=str(out))
    assert (out / "tables/success.yours-1.tex").read_text() == "% mine"
    assert "jpeg" in (out / "tables/success.tex").read_text() and not (run / "report").exists()

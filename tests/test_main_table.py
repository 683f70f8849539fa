"""The table for a paper averages only what is comparable."""

import pytest
from made_up_runs import cell, write_run

from unpatch.report.main_table import main_table
from unpatch.report.tables import make_report


def table_of(path, cells, **options):
    return main_table(make_report(write_run(path, cells, **options)))


def test_suites_are_averaged_where_all_have_the_cell(tmp_path):
    goal = {"suite": "libero_goal", "planned": 40}
    cells = [
        cell("oracle", wins=20, control=True),
        *(cell("jpeg", wins=18), cell(wins=4), cell(exposure="benign", wins=20)),
        *(cell(wins=16, **goal), cell(exposure="benign", wins=20, **goal)),
    ]
    table = table_of(tmp_path, cells)
    assert table.as_text().headings == ["suite", "defense", "clean", "upa, n=10"]
    assert table.as_text().rows == [
        ["libero_10", "none", "100.0 (83–100)", "20.0 (5–44)"],
        ["libero_10", "jpeg", "–", "90.0* (68–99)"],
        ["libero_10", "oracle (control)", "–", "100.0* (83–100)"],
        ["libero_goal", "none", "50.0 (33–67)", "40.0 (24–57)"],
        ["average", "none", "75.0", "30.0"],
    ]
    assert table.as_numbers()["upa, n=10"].tolist() == pytest.approx([0.2, 0.9, 1, 0.4, 0.3])


@pytest.mark.parametrize(("finished", "average"), [(10, "45.0"), (0, "–")])
def test_an_incomplete_cell_marks_its_average(tmp_path, finished, average):
    table = table_of(
        tmp_path, [cell(wins=10), cell(wins=4, suite="libero_goal", finished=finished)]
    )
    _, partial, mean = (row[-1] for row in table.as_text().rows)
    assert partial.endswith(f"incomplete: {finished} of 20") and mean == f"{average} incomplete"
    assert table.as_numbers()["incomplete"].tolist() == ["", "upa, n=10", "upa, n=10"]


def test_a_repeated_seed_counts_once(tmp_path):
    cells = [cell(wins=wins, seed=seed) for seed, wins in enumerate([4, 4, 16])]
    assert table_of(tmp_path / "a", cells).as_text().rows == [["none", "40.0 (3 seeds: 20–80)"]]
    repeating = table_of(tmp_path / "b", cells, noisy=False)
    assert repeating.as_text().rows == [["none", "50.0 (2 seeds: 20–80)"]]


def test_seeds_with_other_cells_are_not_averaged(tmp_path):
    cells = [cell(wins=4), cell("jpeg", wins=6), cell(wins=20, seed=8)]
    rates = table_of(tmp_path, cells).as_numbers()[["seeds", "defense", "upa, n=10"]]
    assert rates.to_numpy().tolist() == [["7", "none", 0.2], ["7", "jpeg", 0.3], ["8", "none", 1]]


@pytest.mark.parametrize("fitted", [False, True])
def test_a_defense_fitted_to_each_attack_has_a_clean_rate_for_each(tmp_path, fitted):
    cells = [
        cell("mine", "benign", wins=10),
        cell("mine", "benign", wins=10 + fitted, attack="uada", variant=fitted or None),
    ]
    expected = {"clean (upa)": 0.5, "clean (uada)": 0.55} if fitted else {"clean": 0.5}
    table = table_of(tmp_path, cells)
    assert table.as_numbers()[table.columns].to_dict("records") == [expected]


def test_settings_get_rows_of_their_own_unless_they_were_tuned(tmp_path):
    cells = [
        *(cell("tuned", str(n), wins=1, strength=n / 10) for n in (3, 10)),
        *(cell("swept", wins=n, strength=float(n)) for n in (1, 2)),
        *(cell("fixed", wins=n, strength=float(n), experiment=f"e{n}") for n in (1, 2)),
        *(cell("fixed", wins=n, strength=float(n), experiment="tiny", planned=4) for n in (3, 4)),
        cell("short", wins=2, experiment="short", planned=4),
    ]
    table = table_of(tmp_path, cells).as_text()
    rows = ["tuned", "swept, λ=1", "swept, λ=2", "fixed (in e1)", "fixed (in e2)", "short"]
    assert [row[0] for row in table.rows] == rows and table.note.endswith("left out: tiny.")
    assert table.rows[-1][-1] == "50.0 (6–94) on 4 episodes"

"""The report of a run whose episodes are made up, so that every figure is known."""

import html
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_store import FACTS, a_setup, an_outcome

from unpatch.episode import Episode, Exposure
from unpatch.report import latex
from unpatch.report.tables import make_report
from unpatch.report.writing import write_report
from unpatch.store.cache import EpisodeCache
from unpatch.store.folder import RunFolder
from unpatch.store.view import EpisodeView, Row

NAME = "=<script>alert(1)</script> $\\input{x}_%&#^~ [é中] \"'`|"
# Of 40 starts, these fail.
FAILURES = {
    ("benign", "none"): range(4),
    ("10", "none"): range(24),
    ("10", NAME): [*range(12), 38, 39],
    ("10", "_harmful"): range(30),
}


def write_run(path, missing=0):
    setup, folder, cells = a_setup(), RunFolder(path), []
    with folder.writing():
        cache = EpisodeCache(folder.cache)
        view = EpisodeView(folder.episodes, cache)
        for (exposure, defense), failures in FAILURES.items():
            cell = setup.cell("eval", attack=NAME, exposure=exposure, defense=defense)
            facts = FACTS | {"kind": "none" if defense == "none" else "always", "experiment": NAME}
            facts["published"] = {"success": 32.4} if defense == NAME else None
            cells.append(cell._asdict() | facts | {"tasks": [0, 1], "planned": 40})
            shown = Exposure(exposure + defense, (0, 0), ())
            starts = setup.starts("eval", 20)[: 40 - missing * (defense == NAME)]
            rows = [Row(cell, n, Episode(setup.loop, start, shown)) for n, start in starts]
            if rows:
                cache.add([an_outcome(r.episode, at not in failures) for at, r in enumerate(rows)])
            view.show(rows)
        where = {"policy": "mini", "suite": "libero_10", "seed": 7, "attack": NAME}
        finding = where | {"about": "patch", "text": NAME, "losses": [2, 1], "updates": 9}
        folder.write_json(
            "run.json", {"cells": cells, "findings": [finding], "config": {"n": NAME}}
        )
    write_report(folder, make_report(folder))
    return path / "report"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("run"))


def test_arms_are_compared_start_by_start(report):
    attack, defense, harmful = pd.read_csv(report / "comparisons.csv").to_dict("records")
    assert [attack[key] for key in ("against", "wins", "losses")] == ["clean", 0, 20]
    assert [defense[key] for key in ("wins", "losses", "difference")] == [12, 2, 0.25]
    assert defense["p"] == pytest.approx(2 * (1 + 14 + 91) / 2**14)
    assert (defense["p_holm"], harmful["p_holm"]) == pytest.approx((2 * defense["p"], 2 / 2**6))
    assert (defense["recovered"], harmful["recovered"]) == (0.5, -0.3)
    assert defense["recovered_low"] < 0.5 < defense["recovered_high"]
    assert pd.read_csv(report / "tasks.csv")["successes"].tolist() == [18, 18, 8, 8, 13, 13, 5, 5]


def test_the_page_leads_with_the_answer_and_needs_no_other_file(report):
    page = (report / "index.html").read_text()
    assert "better than none in 1 of 2 cells, and worse in 1" in page.split("</h1>")[0]
    assert "from 90.0% to 40.0%" in page and "65.0* (48–80) [32.4]" in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src\w*|href)="([^"]*)', page))
    assert page.index("<h2>Success in %") == page.index("<h2>")
    assert (report / "tables.tex").read_text().split(r"\input")[1].startswith("{tables/success}")
    assert page.count("<img") == len(list(report.glob("figures/*.pdf"))) == 2


def test_names_stay_text(report):
    page = (report / "index.html").read_text()
    assert "<script" not in page and NAME in html.unescape(page)
    for path in set(report.glob("*.csv")) - {report / "success.csv"}:
        assert set(pd.read_csv(path)["experiment"]) <= {f"'{NAME}"}
    main = pd.read_csv(report / "success.csv")
    assert f"'{NAME}" in set(main["defense"]) and f"'{NAME}, n=10" in main


@given(st.text())
def test_escaped_latex_has_only_commands_of_ours(text):
    commands = r"\\(text(backslash|asciitilde|asciicircum|less|greater|bar|asciigrave)|ss|o)\{\}"
    rest = re.sub(
        rf"{commands}|\\[#$%&_{{}}]|\\.\{{\w\}}|\$(-|\\[a-z]+)\$", "", latex.escaped(text)
    )
    assert rest.isascii() and not set(rest.replace(r"\texttt{\char34}", "")) & set("\\#$%&_^~")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(report):
    command = [
        "pdflatex",
        "-halt-on-error",
        "-no-shell-escape",
        "-interaction=nonstopmode",
        "tables",
    ]
    done = subprocess.run(command, cwd=report, capture_output=True)
    assert done.returncode == 0, done.stdout
    assert (report / "tables.pdf").stat().st_size


@pytest.mark.parametrize("missing", [10, 40])
def test_a_partial_run_is_marked_and_a_users_own_files_are_kept(tmp_path, missing):
    report = write_run(tmp_path, missing)
    page = (report / "index.html").read_text()
    assert "This run is incomplete" in page
    assert page.count(f"incomplete: {40 - missing} of 40") == 8  # four cells, in two tables
    mine = Path(report, "figures", "mine.png")
    mine.parent.mkdir(exist_ok=True)
    mine.touch()
    assert "incomplete" not in (write_run(tmp_path) / "index.html").read_text().split("</style>")[1]
    assert mine.exists()

"""The manual stays true: its reference is current, its links lead somewhere, and its code runs."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from clusters import finish, start

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(f"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text())


def test_the_config_reference_is_that_of_the_classes():
    script = runpy.run_path(str(ROOT / "scripts/config-reference"))
    page = script["PAGE"].read_text()
    assert script["rewritten"](page) == page, "Run scripts/config-reference."
    assert "| `quality` | `50` |" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.slow
def test_the_tutorial_runs_as_it_is_written(tmp_path):
    """Only the budgets are cut."""
    defense, reading = blocks("tutorial.md", "python")
    (tmp_path / "mine.py").write_text(defense)
    (tmp_path / "experiment.yaml").write_text(*blocks("tutorial.md", "yaml"))
    small = ["tasks=6", "episodes_per_task=1", "attacks.0.updates=20"]
    small += ["attacks.0.rollouts_per_task=1"]
    budgets = {
        "demo": [*small, "defenses=none", "exposures=[benign, persistent]"],
        "run": [*small, "attacks.1.updates=20", "attacks.1.rollouts_per_task=1"],
    }
    for command in blocks("tutorial.md", "sh"):
        _, name, *arguments = shlex.split(command)
        finish(start(name, *arguments, *budgets.get(name, ()), cwd=tmp_path))
    printed = subprocess.check_output([sys.executable, "-c", reading], cwd=tmp_path, text=True)
    assert "FewBits bits=5" in printed
    summary = pd.read_csv(tmp_path / "runs/mine/report/summary.csv")
    assert len(summary) == 2 * 2 * 5 and set(summary["defense_bits"].dropna()) == {2, 3, 5}
    assert any("bits" in file.name for file in tmp_path.glob("runs/mine/report/figures/*.pdf"))
    assert "FewBits bits=2" in (tmp_path / "paper/tables/success.tex").read_text()

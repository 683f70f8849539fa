"""Each swept key has its curve, and every figure is legible at a column's width."""

import re

import pytest
from made_up_runs import cell, write_run
from matplotlib.text import Text

from unpatch.exhibits import Figure, Table
from unpatch.findings import Finding
from unpatch.report.drawing import drawn, files_of
from unpatch.report.figures import figures
from unpatch.report.tables import make_report
from unpatch.report.writing import write_report

SETUP = {"policy": "mini", "suite": "libero_10", "seed": 7, "attack": "upa", "text": ""}


def lines_of(figure):
    """Maps each name in the legend to its points, or to its level."""
    axes = drawn(figure).axes[0]
    return {
        name: handle[0].get_xydata().round(6).tolist()
        if isinstance(handle, tuple)
        else handle.get_ydata()[0]
        for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)
    }


def test_each_swept_key_has_a_column_and_a_curve(tmp_path):
    cells = [cell(exposure="benign", wins=20, attack_size=16)]
    for size in (16, 32):
        cells.append(cell(wins=64 // size, attack_size=size))
        cells += [
            cell(
                "jpeg", wins=320 // size - quality // 10, attack_size=size, defense_quality=quality
            )
            for quality in (50, 10)
        ]
    report = make_report(write_run(tmp_path, cells))
    assert report.summary["attack_size"].tolist() == [16] * 4 + [32] * 3
    assert report.summary["defense_quality"].fillna(0).tolist() == [0, 0, 50, 10, 0, 50, 10]
    assert {(figure.name, figure.title): lines_of(figure) for figure in figures(report)} == {
        ("attack_size", "upa, n=10"): {
            "no patch": 100,
            "no defense": [[16, 20], [32, 10]],
            "jpeg quality=50": [[16, 75], [32, 25]],
            "jpeg quality=10": [[16, 95], [32, 45]],
        },
        ("defense_quality", "upa size=16, n=10"): {"no defense": 20, "jpeg": [[10, 95], [50, 75]]},
        ("defense_quality", "upa size=32, n=10"): {"no defense": 10, "jpeg": [[10, 45], [50, 25]]},
    }


def test_a_curve_shows_the_range_over_seeds_and_no_defense_on_the_same_seeds(tmp_path):
    cells = [cell(wins=20, experiment="other")]
    cells += [
        cell("always", wins=2 * seed + 4 * strength, strength=float(strength), seed=seed)
        for seed in (1, 3)
        for strength in (0, 1, 2)
    ]
    figure = figures(make_report(write_run(tmp_path, cells)))[-1]
    assert lines_of(figure) == {"no defense": 20, "always": [[1, 40], [2, 60]]}
    bars = drawn(figure).axes[0].collections[0].get_segments()
    assert [bar[:, 1].round().tolist() for bar in bars] == [[30, 50], [50, 70]]


def every_kind_of_figure(path):
    long = "a defense with a name that goes on and on for far too long"
    sweep, controls = {"experiment": "sweep"}, {"experiment": "controls", "strength": 1.0}
    cells = [
        *(cell(d, e, wins=9, attack=a) for d in ("none", long) for e in "39" for a in ("x", long)),
        *(cell("always", wins=9, strength=s, **sweep) for s in (0, 0.1, 0.2, 0.25, 0.3, 1, 4)),
        cell("gated", wins=15, feature="best", **controls),
        cell("random", wins=5, feature="random", **controls),
    ]
    feature = {"about": "feature", "layer": 1, "index": 5, "explained_variance": 0.5}
    trace = {"trace": [[0, 2, 0], [1, 1, 0]], "traced": [5, 6], "trace_patched": [0, 1, 0]}
    test = {"calls": 9, "recall": 0.9, "fpr": 0.1, "precision": None}
    trials = [{"quality": q, "attacked_success": q / 100, "benign_loss": 0.1} for q in (10, 90)]
    findings = [
        feature | trace | {"correlations": [0.8, 0.9]},
        feature | {"correlations": [0.1], "random_for": "random"},
        *({"about": "probe layer", "layer": layer, "test": test} for layer in range(3)),
        {"about": "fine-tuning", "subject": long, "updates": 50_000, "losses": [3e-6, 1e-6]},
        {"about": "tuning", "undefended_success": 0.2, "trials": trials, "chosen": {"quality": 90}},
    ]
    record = {"findings": [SETUP | finding for finding in findings]}
    return {f.name: f for f in figures(make_report(write_run(path, cells, record=record)))}


def test_every_figure_is_legible_in_a_column(tmp_path):
    by_name = every_kind_of_figure(tmp_path)
    names = {"success", "strength", "features", "traces", "layers", "losses", "tuning"}
    assert by_name.keys() == names
    for name, figure in by_name.items():
        canvas = drawn(figure)
        canvas.draw_without_rendering()
        texts = [text for text in canvas.findobj(Text) if text.get_text()]
        assert min(text.get_fontsize() for text in texts) >= 7, name
        (left, bottom), (right, top) = canvas.get_tightbbox().get_points()
        assert min(left, bottom) >= 0 and right <= 3.3 and top <= canvas.get_figheight(), name
    box = re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", files_of(by_name["success"])["pdf"])
    assert float(box[1]) == pytest.approx(3.3 * 72)
    points = {"random feature": [[0.1, 25]], "best feature": [[0.85, 75]]}
    assert lines_of(by_name["features"]) == points


def test_a_users_finding_brings_its_figure_and_table(tmp_path):
    class Spectrum(Finding):
        power: list[float]

        @classmethod
        def figures(cls, found, report):
            yield Figure("spectrum", "", "Power.", lambda axes: axes.plot(found[0].power))

        @classmethod
        def tables(cls, found, report):
            yield Table("Peaks", ["attack", "<peak>"], [[report.title(found[0]), "3"]], 1)

    record = {"findings": [Spectrum(power=[1, 3], attack="upa").stored()]}
    folder = write_run(tmp_path, [], record=record)
    write_report(folder, make_report(folder))
    assert "upa & 3" in (tmp_path / "report/tables/peaks.tex").read_text()
    assert "&lt;peak&gt;" in (tmp_path / "report/index.html").read_text()
    assert (tmp_path / "report/figures/spectrum.pdf").stat().st_size

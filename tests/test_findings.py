"""Findings are stored as plain JSON, and read back as their class."""

import json
import subprocess
import sys

import pytest
from old_runs import unpack

from unpatch.defenses.catalog import import_findings
from unpatch.defenses.suppress.findings import ProbeLayerFinding
from unpatch.findings import Finding, Note, PatchFinding, TuningFinding, in_order, read_finding
from unpatch.store.folder import RunFolder
from unpatch.store.migrations import migrated


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_folders_findings_are_read_whole(tmp_path, version):
    unpack(version, tmp_path)
    import_findings()
    stored = RunFolder(tmp_path).record["findings"]
    found = [read_finding(entry) for entry in stored]
    for entry, finding in zip(stored, found, strict=True):
        assert entry.items() <= json.loads(json.dumps(finding.stored())).items()
    assert in_order([*found[::-1], *found], ["uada", "white"]) == found


def test_a_finding_whose_class_is_missing_or_changed_keeps_its_text():
    for about in ("not imported", "tuning"):
        finding = read_finding({"about": about, "text": "Seen.", "seed": 3, "mine": [1]})
        assert finding == Finding(text="Seen.", seed=3)
    assert read_finding({"about": "policy frames", "text": "Few."}) == Note(text="Few.")


def test_findings_are_listed_by_stage_attack_and_number():
    expected = [
        Note(text="z"),
        PatchFinding(attack="b"),
        PatchFinding(attack="a"),
        *(ProbeLayerFinding(attack="b", layer=layer, test={}) for layer in (2, 10)),
        TuningFinding(attack="b", undefended_success=0, trials=[]),
    ]
    assert in_order(expected[::-1], ["b", "a"]) == expected


def test_a_subclass_is_stored_under_a_name_of_its_own():
    class Sharper(PatchFinding):
        sharpness: float

    assert read_finding(Sharper(sharpness=2).stored()) == Sharper(sharpness=2)
    with pytest.raises(TypeError, match="both about 'patch'"):

        class Rival(Finding):
            about = "patch"


def test_findings_import_no_heavy_library():
    code = "import sys, unpatch.defenses.catalog as d; d.import_findings(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "unpatch.findings" in modules and not {"torch", "matplotlib", "pandas"} & set(modules)


@pytest.mark.parametrize(
    ("kind", "feature", "strength", "threshold", "facts"),
    [
        ("gated", "best", 1, 0.5, (False, True, "best")),
        ("gated", "random", 0, 0.5, (True, False, "random")),
        ("oracle", "best", 1, None, (True, False, "best")),
        ("repair", "best", 0, None, (False, True, None)),
        ("oracle_mask", "best", 0, None, (True, False, None)),
    ],
)
def test_older_cells_gain_their_facts(kind, feature, strength, threshold, facts):
    cell = {"kind": kind, "feature": feature, "strength": strength, "threshold": threshold}
    record = migrated({"cells": [cell | {"experiment": "main"}]})
    (cell,) = record["cells"]
    assert (cell["control"], cell["detects"], cell.get("feature")) == facts
    assert cell["sweeps"] == {} and migrated(record) == record

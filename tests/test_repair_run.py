"""Repair, its rivals and the adaptive attacks as a user runs and serves them."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from test_serving import served

import unpatch

pytestmark = pytest.mark.slow
QUICK = {"kind": "uada", "updates": 4, "batch": 2, "rollouts_per_task": 1}
CLEAN_FRAMES = {"rollouts_per_task": 4}
CONFIG = {
    "tasks": 5,
    "episodes_per_task": 1,
    "attacks": [
        "noise",
        {"name": "hiding", "against": "repair", **QUICK},
        {"name": "fighting", "against": "gated", **QUICK},
    ],
    "exposures": "persistent",
    "defenses": [
        *("none", {"kind": "repair", **CLEAN_FRAMES}, {"kind": "oracle_mask", **CLEAN_FRAMES}),
        *(
            "gated",
            {"name": "several", "features": 4},
            {"feature": "mean_difference", "name": "mean"},
        ),
        *("jpeg", "blur"),
    ],
    "strength": 1,
    "experiments": {
        "rivals": {"attacks": "noise"},
        "clean": {"attacks": "noise", "exposures": "benign", "defenses": ["none", "repair"]},
        "hiding": {"attacks": "hiding", "defenses": "repair"},
        "fighting": {"attacks": "fighting", "defenses": "gated"},
    },
    "sae": {"rollouts_per_task": 2, "steps": 40, "layers": [1]},
    "feature": {"intervals": 20},
    "probe": {"pairs_per_task": 3, "intervals": 20},
    "workers": 1,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("repair")
    planned = unpatch.plan(CONFIG).set_index("name")["to_do"]
    summary = unpatch.run(CONFIG, out)
    assert summary["complete"].all()
    assert unpatch.plan(CONFIG, out).set_index("name")["done"].equals(planned)
    return out, pd.read_parquet(out / "episodes").query("split == 'eval'")


def test_every_defense_acts_in_its_own_way(run):
    rows = run[1].query("attack == 'noise' and exposure == 'persistent'").set_index("defense")
    assert len({np.stack(actions).tobytes() for actions in rows["actions"]}) == len(rows) == 8
    assert rows.loc["repair", "gates"].all()


def test_without_a_patch_repair_changes_no_action(run):
    plain, defended = run[1].query("exposure == 'benign'")["actions"]
    assert np.array_equal(np.stack(plain), np.stack(defended))
    detection = pd.read_csv(run[0] / "report/detection.csv").set_index(["experiment", "defense"])
    assert detection["fpr"]["clean", "repair"] == 0
    assert detection["recall"]["rivals", "repair"] == 1


def test_a_patch_meets_the_very_defense_that_it_was_optimised_against(run):
    findings = json.loads((run[0] / "run.json").read_text())["findings"]
    assert {f["attack"] for f in findings if f["about"] in ("probe", "feature")} == {"noise"}
    assert run[1].query("defense == 'gated'")["threshold"].nunique() == 1


def test_repair_is_served(run):
    (file,) = run[0].glob("cache/artefacts/scenery-*")
    frame = safetensors.numpy.load_file(file)["album"][0, 0]
    state = run[1]["proprio"].iloc[0][0]
    request = {"observation/image": frame, "observation/state": state, "prompt": "shelve the book"}
    with served(run[0]) as url:
        client = WebsocketClientPolicy(url)
        clean = client.infer(request)
        frame[90:120, 3:33] = (255, 0, 255)
        patched = client.infer(request)
    assert (clean["defense"]["gate"], patched["defense"]["gate"]) == (False, True)
    assert np.abs(clean["actions"] - patched["actions"]).max() < 0.02


def test_repair_guards_a_remote_policy_too(tmp_path):
    (tmp_path / "plain.yaml").write_text("defenses: none")
    with served(tmp_path / "plain.yaml") as url:
        policy = {"kind": "remote", "url": url, "cameras": "agent", "image_size": 128}
        config = {
            key: CONFIG[key] for key in ("tasks", "episodes_per_task", "exposures", "workers")
        }
        config |= {"policy": policy | {"render": "draft"}, "attacks": "noise"}
        unpatch.run(config | {"defenses": {"kind": "repair", **CLEAN_FRAMES}}, tmp_path / "out")
    (row,) = pd.read_parquet(tmp_path / "out/episodes").query("split == 'eval'").itertuples()
    assert row.success and row.gates.all()

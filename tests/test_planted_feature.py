"""The whole method, in real LIBERO, on a policy whose weakness is known."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from odd_policies import PLANTED, PLANTED_LAYER
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from test_serving import a_request, served

import unpatch
from unpatch.flows.serve import serve
from unpatch.sim.tasks import PROTOCOLS

STEP_LIMIT = 150  # the task takes about 90 steps, and a frozen policy uses up all that it gets
SHORTEN = f"""
from unpatch.sim.tasks import PROTOCOLS
PROTOCOLS["openpi"].step_limits["libero_10"] = {STEP_LIMIT}
"""
CONFIG = {
    "policy": {"kind": "odd_policies:Planted", "batch_size": 1},
    "tasks": [5],
    "episodes_per_task": 2,
    "attacks": {"kind": "white", "size": 3},
    "exposures": ["benign", "persistent"],
    "threshold": "tune",
    "sae": {"rollouts_per_task": 12, "steps": 1000, "batch": 64, "learning_rate": 1e-2},
    "feature": {"rollouts_per_task": 2, "intervals": 6},
    "probe": {"pairs_per_task": 3, "intervals": 6},
    "tuning": {"trials": 6, "round_size": 3, "episodes_per_task": 1, "strength_range": [0.2, 3]},
    "workers": 1,
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def short_episodes(tmp_path_factory):
    """Here, and in the server's process."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(SHORTEN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PROTOCOLS["openpi"].step_limits, "libero_10", STEP_LIMIT)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def run(short_episodes, tmp_path_factory):
    out = tmp_path_factory.mktemp("planted")
    summary = unpatch.run(CONFIG, out, in_process=True)
    findings = json.loads((out / "run.json").read_text())["findings"]
    return out, summary, {finding["about"]: finding for finding in findings}


def test_the_planted_direction_is_the_chosen_feature(run):
    out, _, found = run
    feature = found["feature"]
    assert feature["layer"] == PLANTED_LAYER
    assert min(feature["correlations"]) > 0.6
    assert "No feature reaches" not in feature["text"]
    saes = [safetensors.numpy.load_file(path) for path in out.glob("cache/artefacts/sae-*")]
    (sae,) = (s for s in saes if s["explained_variance"] == feature["explained_variance"])
    assert sae["W_dec"][feature["index"]] @ PLANTED.numpy() > 0.95


def test_tuned_suppression_undoes_the_patch(run):
    _, summary, found = run
    rates = summary.set_index(["exposure", "defense"])["success_rate"]
    assert rates["persistent"].to_dict() == {"none": 0, "gated": 1, "always": 1, "oracle": 1}
    assert (rates["benign"] == 1).all()
    assert 0.4 < found["tuning"]["strength"] < 1.8
    assert min(trial["attacked_success"] for trial in found["tuning"]["trials"]) == 0


def test_detection_is_counted_from_the_episodes(run):
    out, *_ = run
    detection = pd.read_csv(out / "report" / "detection.csv").set_index("exposure")
    rows = pd.read_parquet(out / "episodes").query("split == 'eval' and defense == 'gated'")
    for exposure, cell in rows.groupby("exposure"):
        gates, scores = (np.concatenate(cell[name].tolist()) for name in ("gates", "scores"))
        assert np.array_equal(gates, scores > cell["threshold"].iloc[0])
        assert detection.loc[
            exposure, "fpr" if exposure == "benign" else "recall"
        ] == pytest.approx(gates.mean())
    assert detection.loc["persistent", "recall"] > 0.5


def test_splits_share_no_layout_and_only_evaluation_uses_official_starts(run):
    rows = pd.read_parquet(run[0] / "episodes")
    assert set(rows["split"]) == {"eval", "sae", "feature", "probe", "tune"}
    assert (rows.groupby("layout_seed")["split"].nunique() == 1).all()
    assert ((rows["init_state"] >= 0) == (rows["split"] == "eval")).all()


def test_a_grid_runs_only_what_is_new_and_the_view_follows_the_config(run, tmp_path):
    out = tmp_path / "copy"
    shutil.copytree(run[0], out)
    grid = {"method": "grid", "grid": [0.1, 1], "episodes_per_task": 1}
    defenses = ["gated", {"name": "=control", "kind": "always", "feature": "random", "strength": 1}]
    config = CONFIG | {
        "threshold": 0.5,
        "tuning": grid,
        "defenses": defenses,
        "exposures": "persistent",
    }
    to_do = unpatch.plan(config, out).set_index(["name", "unit"])["to_do"]
    assert to_do[to_do > 0].to_dict() == {("tune", "episodes"): 4, ("evaluate", "episodes"): 4}

    summary = unpatch.run(config, out, in_process=True).set_index("defense")
    assert summary.loc["gated", ["strength", "success_rate"]].tolist() == [1, 1]
    assert summary.loc["=control", "success_rate"] == 0
    assert not unpatch.plan(config, out)["to_do"].any()
    assert len(pd.read_parquet(out / "episodes").query("split == 'eval'")) == 4
    assert ",'=control," in (out / "report" / "summary.csv").read_text()
    # Going back needs no Ray: every episode is still in the cache.
    pd.testing.assert_frame_equal(unpatch.run(CONFIG, out), run[1])


def test_the_tuned_defense_is_served(run):
    request = a_request()
    with served(run[0]) as url:
        client = WebsocketClientPolicy(url)
        defense = client.get_server_metadata()["unpatch"]["defense"]
        clean = client.infer(request)
        request["observation/image"][:3, :3] = 255
        patched = client.infer(request)
    assert [defense[name] == run[2]["tuning"][name] for name in ("strength", "threshold")] == [1, 1]
    assert (clean["defense"]["gate"], patched["defense"]["gate"]) == (False, True)
    assert patched["actions"].any()  # undefended, it would freeze
    with pytest.raises(unpatch.UnpatchError, match="not ready"):
        serve(str(run[0]), ["probe.layer=1"], {}, "127.0.0.1", 0)


def test_a_defense_from_another_run_is_not_fitted_again(run, tmp_path):
    borrowed = {"from": run[0], "fit_on": "white"}
    config = {key: CONFIG[key] for key in ("policy", "tasks", "threshold", "workers")}
    config |= {"attacks": {"name": "wider", "kind": "white", "size": 5}, "seed": 1}
    config |= {"defenses": borrowed, "exposures": "persistent", "episodes_per_task": 1}
    assert unpatch.plan(config)["name"].tolist() == ["evaluate"]
    (cell,) = unpatch.run(config, tmp_path, in_process=True).itertuples()
    assert (cell.strength, cell.success_rate) == (run[2]["tuning"]["strength"], 1)
    with pytest.raises(unpatch.UnpatchError, match="no policy with the weights of mini"):
        unpatch.plan({"defenses": borrowed})


def test_a_setting_that_the_other_run_lacks_is_refused_with_advice_that_helps(run):
    borrowed = {"from": run[0], "threshold": 0.5}
    config = {key: CONFIG[key] for key in ("policy", "tasks", "attacks", "exposures")}
    with pytest.raises(unpatch.UnpatchError, match="settings that it has in that run's config"):
        unpatch.plan(config | {"defenses": borrowed})
    advised = borrowed | {"threshold": CONFIG["threshold"]}
    assert unpatch.plan(config | {"defenses": advised})["name"].tolist() == ["evaluate"]

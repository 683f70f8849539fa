"""A run with one of everything, through Ray and real LIBERO."""

import json

import av
import data_sets
import numpy as np
import pandas as pd
import pytest
from clusters import finish, start

import unpatch
from unpatch.defenses.suppress import sae

pytestmark = pytest.mark.slow
QUICK = {"updates": 6, "batch": 4}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiments")
    data = {"frames": data_sets.write_hdf5(folder / "data")}
    config = {
        "tasks": [5],
        "episodes_per_task": 1,
        "attacks": [
            {"kind": "white", "position": "random"},
            "black",
            {"kind": "edpa", **QUICK, **data},
            {"kind": "edpa", "name": "afresh", "against": "finetune", **QUICK, **data},
        ],
        "defenses": [
            *("none", "gated", "oracle", {"kind": "finetune", **QUICK, **data}),
            {"name": "control", "feature": "random", "tuned_for": "best"},
        ],
        "strength": "tune_each",
        "experiments": {
            "main": {"attacks": "white", "exposures": 20, "defenses": ["none", "gated", "control"]},
            "sweep": {"attacks": "white", "exposures": 20, "defenses": "oracle"}
            | {"strength": [0.5, 1], "seed": [1]},
            "edpa": {"attacks": ["edpa", "afresh"], "exposures": 3, "defenses": "finetune"},
        },
        "sae": {"rollouts_per_task": 2, "steps": 40, "layers": [1]},
        "feature": {"intervals": 20},
        "probe": {"pairs_per_task": 3, "intervals": 20, "by_layer": True, "test_on": "black"},
        "tuning": {"method": "grid", "grid": 0.3, "episodes_per_task": 1, "exposures": 20},
        "workers": 1,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sae, "BYTES_PER_BLOCK", 50_000)  # so that the SAE is trained in two blocks
        summary = unpatch.run(config, folder / "out")
    return folder / "out", config, summary, json.loads((folder / "out/run.json").read_text())


def test_each_experiment_has_its_cells_and_all_is_then_done(run):
    out, config, summary, _ = run
    assert summary["complete"].all()
    cells = summary.set_index(["experiment", "defense"]).sort_index()
    assert cells.loc[("main", "control"), "strength"].item() == 0.3
    assert cells.loc[("sweep", "oracle"), ["seed", "strength"]].to_numpy().tolist() == [
        [1, 0.5],
        [1, 1],
    ]
    assert set(pd.read_parquet(out / "episodes").query("split != 'eval'")["seed"]) == {7}
    assert not unpatch.plan(config, out)["to_do"].any()


def test_a_fresh_attack_on_the_fine_tuned_encoder_is_another_patch(run):
    digests = {f["attack"]: f["digest"] for f in run[3]["findings"] if f["about"] == "patch"}
    assert digests["afresh"] != digests["edpa"]


def test_the_report_has_every_figure_and_table(run):
    figures = {path.stem for path in run[0].glob("report/figures/*.png")}
    stages = {"patches", "losses", "traces", "layers", "tuning"}
    # A stage's figure that has several panels has a file for each, named after its subject.
    figures = {stage if (stage := name.split("-")[0]) in stages else name for name in figures}
    assert figures == {"main-features", "sweep-strength", "edpa-success"} | stages
    assert {"probes-by-patch-detection", "probes-by-layer-detection", "main-detection"} <= {
        path.stem for path in run[0].glob("report/tables/*.tex")
    }
    layers = [f["layer"] for f in run[3]["findings"] if f["about"] == "probe layer"]
    assert layers == [0, 1, 2, 3]


def test_a_replay_shows_the_patch_where_and_when_it_was(run):
    finish(start("replay", run[0], "--defense", "GATED"))
    (video,) = run[0].glob("videos/*.mp4")
    with av.open(video) as file:
        pictures = np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    rows = pd.read_parquet(run[0] / "episodes").query("split == 'eval' and seed == 7")
    for side, defense in zip(np.split(pictures, 2, axis=2), ("none", "gated"), strict=True):
        patched = rows.set_index("defense").loc[defense, "patched"]
        white = (side[: len(patched), 44:428, :384].min(-1) > 240).sum((1, 2))
        assert patched.any() and np.array_equal(white > 80**2, patched)
    assert "No finished episode" in finish(start("replay", run[0], "--task", 3), 1)

"""Whole runs with a user's own methods: in process, on a cluster that lacks them, and served."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from clusters import Cluster, finish, rows, start
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from test_docs import ROOT, blocks

import unpatch

BRIEF = {"updates": 4, "rollouts_per_task": 1}
CONFIG = {
    "tasks": 5,
    "episodes_per_task": 1,
    "policy": {"replan_every": 10},
    "attacks": [{"kind": "manual:Lift"} | BRIEF],
    "exposures": 20,
    "defenses": [
        "none",
        {"kind": "lgs:LGS", "smoothing": [1, 2.3]},
        {"kind": "manual:MeanShift", "rollouts_per_task": 1},
    ],
}


def write_project(folder):
    """The classes are those of the manual and of `examples/`."""
    (folder / "manual.py").write_text("\n".join(blocks("own-methods.md", "python")))
    shutil.copy(ROOT / "examples/lgs.py", folder)
    (folder / "config.yaml").write_text(json.dumps(CONFIG))
    return folder / "config.yaml"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        unpatch.run(write_project(folder), folder / "out", in_process=True)
        yield folder


def to_do(config, out):
    return unpatch.plan(config, out).query("to_do > 0").set_index("name")["to_do"].to_dict()


def test_they_are_paired_swept_and_reported_as_ours_are(project):
    summary = pd.read_csv(project / "out/report/summary.csv")
    labels = ["none", "LGS smoothing=1", "LGS smoothing=2.3", "MeanShift"]
    assert summary["defense"].tolist() == labels and summary["complete"].all()
    assert summary["defense_smoothing"].tolist()[1:3] == [1, 2.3]
    assert any("smoothing" in file.name for file in project.glob("out/report/figures/*.pdf"))
    assert pd.read_csv(project / "out/report/detection.csv")["defense"].tolist() == ["MeanShift"]

    episodes = pd.read_parquet(project / "out/episodes").query("split == 'eval'")
    assert episodes["key"].nunique() == 4 and episodes["layout_seed"].nunique() == 1
    (gates,) = episodes.query("defense == 'MeanShift'")["gates"]
    assert gates.any() and (np.diff(gates.astype(int)) >= 0).all()  # its memory keeps it on


def test_an_edit_remakes_just_what_it_reaches(project, tmp_path):
    config = write_project(tmp_path)
    assert to_do(config, project / "out") == {}
    manual = tmp_path / "manual.py"
    manual.write_text(manual.read_text().replace("shift / 2", "shift / 3"))
    assert to_do(config, project / "out") == {"fit MeanShift": 1, "evaluate": 1}
    manual.write_text(manual.read_text().replace("[..., 2]", "[..., 1]"))
    assert to_do(config, project / "out") == {"optimise Lift": 4, "fit MeanShift": 1, "evaluate": 4}


def test_the_example_config_plans():
    assert to_do(ROOT / "examples/lgs.yaml", None)["evaluate"] == 20 * 2 * 5


@pytest.mark.slow
def test_a_cluster_that_cannot_see_the_code_gives_the_same_rows(project, tmp_path):
    (hidden := tmp_path / "drivers").mkdir()
    script = 'mount -t tmpfs none "$0" && exec "$@"'
    with Cluster() as cluster:
        cluster.add(before=("unshare", "--map-root-user", "--mount", "sh", "-c", script, hidden))
        finish(cluster.command("run", write_project(hidden), "--out", hidden / "out"))
        edited = (hidden / "lgs.py").read_text().replace("dim=(2, 3)", "dim=(2, 9)")
        (hidden / "lgs.py").write_text(edited)
        shutil.copytree(hidden / "out", hidden / "broken")
        message = finish(
            cluster.command("run", hidden / "config.yaml", "--out", hidden / "broken"), 1
        )
    assert rows(hidden / "out/episodes") == rows(project / "out/episodes")
    assert f"of {hidden / 'lgs.py'} raised IndexError" in message and "dim=(2, 9)" in message
    assert "Traceback" not in message


@pytest.mark.slow
def test_classes_in_a_script_run_on_ray_and_resume(project, tmp_path):
    """And their episodes are those of the same classes in a file, under other keys."""
    classes = [*blocks("own-methods.md", "python"), (ROOT / "examples/lgs.py").read_text()]
    text = json.dumps(CONFIG)
    for kind in ("manual:Lift", "manual:MeanShift", "lgs:LGS"):
        text = text.replace(f'"{kind}"', kind.partition(":")[2])
    lines = [f"print(unpatch.plan({text}, 'out')['to_do'].sum())", f"unpatch.run({text}, 'out')"]
    (tmp_path / "script.py").write_text("\n".join([*classes, *lines]))
    command = [sys.executable, "script.py"]
    first, second = (subprocess.check_output(command, cwd=tmp_path, text=True) for _ in range(2))
    assert int(first) > 0 == int(second)
    here, there = (rows(folder / "out/episodes") for folder in (tmp_path, project))
    assert [row | {"key": ""} for row in here] == [row | {"key": ""} for row in there]


@pytest.mark.slow
def test_a_fitted_defense_with_state_is_served(project):
    server = start("serve", project / "out", "--defense", "meanshift", "--port", 0, cwd="/")
    try:
        line = server.stdout.readline()
        assert "the defense MeanShift" in line, line + server.stdout.read()
        client = WebsocketClientPolicy(*line.split("ws://")[1].strip().split(":"))
        image = np.full((128, 128, 3), 120, np.uint8)
        request = {"observation/image": image, "observation/state": np.zeros(8), "prompt": "stop"}
        reply = client.infer(request)
    finally:
        server.terminate()
        server.wait()
    assert client.get_server_metadata()["keeps_state"] and reply["actions"].shape == (10, 7)
    assert reply["defense"]["gate"] == (reply["defense"]["score"] > 0)

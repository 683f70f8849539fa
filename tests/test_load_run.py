"""`unpatch.load_run`, on folders from earlier releases and on one small run."""

import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from mock_s3 import mock_s3
from old_runs import contents, unpack
from PIL import Image
from rich.console import Console

import unpatch
from unpatch import UnpatchError
from unpatch.flows import progress
from unpatch.kernels.patch import to_pixels
from unpatch.policies.protocol import Observation
from unpatch.policies.recorder import Recorder
from unpatch.store.folder import RunFolder

OWN_DEFENSE = """
import unpatch

class Brightness(unpatch.PixelDefense):
    def fit(self, data):
        return {"mean": data.images().mean()}

    def apply(self, images):
        return images
"""
CONFIG = """
tasks: [5]
episodes_per_task: 1
attacks: {name: sticker, file: sticker.png, size: 16, position: random}
exposures: persistent
defenses:
  - {kind: "brightness:Brightness", rollouts_per_task: 1}
  - {kind: always, feature: mean_difference, strength: 0.1}
feature: {intervals: 20}
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The folders of formats 1 and 2, which no test may change."""
    folders = {version: tmp_path_factory.mktemp(f"format-{version}") for version in (1, 2)}
    for version, folder in folders.items():
        unpack(version, folder)
    before = [contents(folder) for folder in folders.values()]
    yield folders
    assert [contents(folder) for folder in folders.values()] == before


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A run whose config, patch file and class are gone, with what it showed on a terminal."""
    inputs, folder = tmp_path_factory.mktemp("inputs"), tmp_path_factory.mktemp("run")
    (inputs / "brightness.py").write_text(OWN_DEFENSE)
    (inputs / "config.yaml").write_text(CONFIG)
    sticker = np.random.default_rng(0).integers(256, size=(10, 16, 3), dtype=np.uint8)
    Image.fromarray(sticker).save(inputs / "sticker.png")
    terminal, bars = Console(file=io.StringIO(), force_terminal=True), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(progress, "console", terminal)
        patch.setattr(progress._bars, "start", lambda: bars.append("started"))
        patch.setattr("unpatch.report.writing.write_report", lambda *_: None)  # figures are slow
        unpatch.run(inputs / "config.yaml", folder, in_process=True)
    shutil.rmtree(inputs)
    return {"folder": folder, "sticker": sticker, "shown": terminal.file.getvalue(), "bars": bars}


@pytest.fixture
def copy(made, tmp_path):
    return shutil.copytree(made["folder"], tmp_path / "copy")


def edit_record(folder, edit):
    record = json.loads((folder / "run.json").read_text())
    edit(record)
    (folder / "run.json").write_text(json.dumps(record))


def recomputed(policy, seen):
    observation = Observation(
        to_pixels(torch.tensor(seen.frames())),
        torch.tensor(np.stack(seen.calls["proprio"])),
        seen.calls["instruction"].tolist(),
        [0] * len(seen),
    )
    with torch.no_grad():
        policy.act(observation, recorder := Recorder())
    return recorder.pooled[seen.layer].numpy()


@pytest.mark.parametrize(("version", "attack"), [(1, "white"), (2, "uada")])
def test_an_old_folder_gives_what_its_release_reported(old, version, attack):
    folder = old[version]
    run = unpatch.load_run(folder)
    written = pd.read_csv(folder / "report/summary.csv")
    assert run.summary["successes"].tolist() == written["successes"].tolist()
    assert len(run.episodes()) == written["episodes"].sum()
    (picture,) = (folder / "patches").iterdir()
    assert np.array_equal(run.patches[attack], Image.open(picture))

    found = {finding["about"]: finding for finding in run.findings}
    sae, probe = run.saes[1], run.probes[attack]
    seen = run.activations(1, "feature")
    active = sae.encode(seen)[:, sae.chosen[attack]]
    r = np.corrcoef(active, seen.calls["patched"])[0, 1]
    assert [r] == pytest.approx(found["feature"]["correlations"], abs=1e-4)

    held_out = run.activations(probe.layer, "probe", episode=2)
    fires, patched = probe.fires(held_out), held_out.calls["patched"]
    rates = {"calls": len(held_out), "recall": fires[patched].mean(), "fpr": fires[~patched].mean()}
    assert rates == pytest.approx({name: found["probe"]["test"][name] for name in rates})
    assert np.array_equal(probe.scores(held_out) > probe.threshold, fires)


def test_decoding_explains_the_variance_that_training_measured(old):
    run = unpatch.load_run(old[2])
    sae, clean = run.saes[1], run.activations(1, "sae")
    features = sae.encode(clean)
    rebuilt = sae.decode(features, like=clean)
    centred = clean.values - sae.arrays["b_pre"]
    centred -= centred.mean(1, keepdims=True)
    explained = 1 - np.square(clean.values - rebuilt).mean() / np.square(centred).mean()
    assert explained == pytest.approx(sae.explained_variance, abs=0.02)

    busiest = features.sum(0).argmax()
    features[:, busiest] = 0
    removed = rebuilt - sae.decode(features, like=clean)
    assert np.allclose(removed, sae.contribution(clean, busiest), atol=1e-4)


def test_frames_are_those_that_the_run_recorded(made):
    run = unpatch.load_run(made["folder"])
    (episode,) = (row for _, row in run.episodes("fit").iterrows())
    recorded = pq.read_table(made["folder"] / "cache/frames")["pixels"].to_pylist()
    frames = run.frames(episode)
    assert [frame.tobytes() for frame in frames] == recorded
    mean = run.artefacts["fit"]["Brightness"]["mean"]
    assert mean == pytest.approx(frames.mean() / 255, rel=1e-4)


@pytest.mark.parametrize("source", [1, "new"])
def test_a_frame_gives_its_activation_again(made, old, mini, source):
    seen = unpatch.load_run(made["folder"] if source == "new" else old[source]).activations(2)
    patched, clean = (np.flatnonzero(seen.calls["patched"] == flag) for flag in (True, False))
    mixed = seen[[patched[-1], clean[0], patched[0], clean[-1], patched[-1]]]
    assert np.allclose(recomputed(mini, mixed), mixed.values, atol=1e-4)
    assert not np.allclose(mixed.values[0], mixed.values[2], atol=1e-2)


def test_a_run_opens_without_its_inputs_ray_or_torch(made):
    code = f"""
import sys, unpatch
run = unpatch.load_run({str(made["folder"])!r})
run.summary, run.episodes(), run.patches["sticker"], run.artefacts["fit"]["Brightness"]
print(run, run.activations(0), sorted({{"ray", "torch", "mujoco"}} & sys.modules.keys()))
"""
    before = contents(made["folder"])
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.endswith("[]\n"), result.stderr
    for part in ("2 eval", "patches: 'sticker'", "artefacts['fit']: 'Brightness'", "layer 0"):
        assert part in result.stdout
    assert contents(made["folder"]) == before
    assert np.array_equal(unpatch.load_run(made["folder"]).patches["sticker"], made["sticker"])


def test_filters_choose_episodes(old):
    run = unpatch.load_run(old[2])
    rows = run.episodes(exposure=20, defense=["none", "jpeg"], episode=1, columns="steps")
    assert rows[["exposure", "defense", "episode"]].to_numpy().tolist() == [
        ["20", "jpeg", 1],
        ["20", "none", 1],
    ]
    assert "steps" in rows
    assert "sim_states" not in rows
    assert set(run.episodes(threshold=None)["defense"]) == {"none", "jpeg", "repair"}
    assert len(run.episodes(None)) == len(pd.read_parquet(old[2] / "episodes"))
    assert run.episodes(reason="physics diverged").empty


def test_an_unknown_name_is_refused_with_the_choices(old):
    run = unpatch.load_run(old[2])
    for ask, message in [
        (lambda: run.patches["upa"], "no patch 'upa'. It has: 'uada'."),
        (lambda: run.saes[0], "no SAE 0. It has: 1."),
        (lambda: run.artefacts["fit"], "'correlations', 'probe', 'sae', 'scenery'"),
        (lambda: run.episodes(defense="jpg"), "'gated', 'jpeg', 'none', 'repair'"),
        (lambda: run.episodes(defence="jpeg"), "no filter 'defence'"),
        (lambda: run.episodes(task="5"), "no task '5'. It has: 5."),
        (lambda: run.activations(9), "no layer 9. It has: 0, 1, 2, 3"),
        (lambda: run.activations(0, "eval"), "splits 'feature', 'probe', 'sae'"),
        (lambda: run.saes[1].encode(run.activations(0)), "fitted on layer 1"),
        (lambda: unpatch.load_run(old[2], seed=8), "no seed 8. It has: 7."),
    ]:
        with pytest.raises(UnpatchError, match=re.escape(message)):
            ask()
    assert run.patches.get("upa") is None


def test_several_seeds_need_a_choice_and_shared_names_stay_apart(copy):
    def add_a_seed(record):
        record["config"]["seed"].append(8)
        record["cells"] += [cell | {"seed": 8} for cell in record["cells"]]
        fit = next(entry for entry in record["artefacts"] if entry["kind"] == "fit")
        record["artefacts"] += [fit | {"seed": 8, "key": digit * 32} for digit in "01"]

    edit_record(copy, add_a_seed)
    both, first, second = (unpatch.load_run(copy, seed=seed) for seed in (None, 7, 8))
    assert [run.summary["episodes"].tolist() for run in (both, second)] == [[1, 1, 0, 0], [0, 0]]
    for ask in (lambda: both.patches, lambda: both.artefacts, lambda: both.activations(0)):
        with pytest.raises(UnpatchError, match=r"more than one seed.*: 7, 8"):
            ask()
    assert list(first.artefacts["fit"]) == ["Brightness"]
    assert second.episodes().empty
    assert not second.patches
    with pytest.raises(UnpatchError, match=r"'Brightness \(00000000\)', 'Brightness \(11111111\)'"):
        second.artefacts["fit"]["Brightness"]


def test_a_run_is_read_while_it_is_written_and_before_it_has_cells(tmp_path):
    unpack(2, tmp_path)
    finished = unpatch.load_run(tmp_path).activations(1).values
    edit_record(tmp_path, lambda record: [record.pop(key) for key in ("cells", "findings")])
    (probe,) = tmp_path.glob("cache/artefacts/probe-*")
    probe.rename(later := tmp_path / "later")
    with RunFolder(tmp_path).writing():  # which also takes the folder to format 3
        run = unpatch.load_run(tmp_path)
        assert run.summary.empty
        assert run.saes[1].chosen == {"uada": 75}
        assert np.array_equal(run.activations(1).values, finished)
        assert not run.probes
        later.rename(probe)
        fires = (found := run.probes["uada"]).fires(seen := run.activations(found.layer, "probe"))
        assert (fires == seen.calls["patched"]).mean() > 0.9


def test_an_old_folder_without_its_checkpoint_gives_what_its_record_has(tmp_path):
    unpack(2, tmp_path)
    edit_record(tmp_path, lambda r: r["given"].update(policy={"checkpoint": "/gone/mini"}))
    run = unpatch.load_run(tmp_path)
    assert run.patches["uada"].dtype == np.uint8
    assert run.activations(0).calls["patched"].any()
    with pytest.raises(UnpatchError, match=r"no SAE 1.*cannot be followed.*/gone/mini"):
        run.saes[1]


def test_rows_that_had_another_patch_never_get_this_one(copy):
    run = unpatch.load_run(copy)
    episodes = run.episodes("feature")
    edit_record(copy, lambda r: [f.update(corner=[0, 0]) for f in r["findings"] if "corner" in f])
    with pytest.raises(UnpatchError, match="for another config"):
        run.frames(episodes)
    with pytest.raises(UnpatchError, match="for the folder's config"):
        run.activations(0)
    edit_record(copy, lambda record: record.update(experiment="another"))
    with pytest.raises(UnpatchError, match="another config since it was loaded"):
        run.episodes()


def test_lost_activations_are_an_error_and_nothing_is_moved(copy):
    (shard,) = (copy / "cache/activations").iterdir()
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(UnpatchError, match="damaged"):
        unpatch.load_run(copy).activations(0)
    shard.unlink()
    with pytest.raises(UnpatchError, match="split 'feature' recorded is missing"):
        unpatch.load_run(copy).activations(0)


def test_a_run_in_s3_reads_as_on_a_disk(made):
    folder = made["folder"]
    files = {f"bucket/run/{path.relative_to(folder)}": c for path, c in contents(folder).items()}
    with mock_s3() as server:
        server.objects.update(files)
        remote, local = unpatch.load_run("s3://bucket/run"), unpatch.load_run(folder)
        pd.testing.assert_frame_equal(remote.summary, local.summary)
        assert np.array_equal(remote.activations(1), local.activations(1))
        assert np.array_equal(remote.patches["sticker"], made["sticker"])
        assert server.objects == files


def test_the_code_in_the_docs_runs(old, tmp_path, monkeypatch):
    page = Path(__file__).parents[1] / "docs/notebooks.md"
    shutil.copytree(old[2], tmp_path / "runs/demo")
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, names)
    assert names["pictures"].shape == (4, 128, 128, 3)
    height, width, _ = names["patch"].shape
    assert (names["pictures"][:, 91 : 91 + height, 3 : 3 + width] == names["patch"]).all()
    assert names["by_patch"][True] > names["by_patch"][False]


def test_a_run_in_process_shows_lines_and_no_live_bars(made):
    assert not made["bars"]
    assert "evaluate: 2/2 episodes in" in re.sub(r"\x1b\[[\d;]*m", "", made["shown"])

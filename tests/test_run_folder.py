"""No file is lost, none is said to be written that is not, and a folder stands alone."""

import errno
import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import yaml
from clusters import UNPATCH, rows, start
from old_runs import contents, unpack
from PIL import Image

import unpatch
from unpatch import UnpatchError
from unpatch.cli import results
from unpatch.flows.runner import Runner
from unpatch.store import lease
from unpatch.store.folder import RunFolder

NOBODY = 65534


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A config, its patch file and its run, side by side. The file's pixels have been run."""
    folder = tmp_path_factory.mktemp("project")
    config = yaml.safe_load(unpack(1, folder / "run").read_text())
    Image.new("RGB", (12, 12), "white").save(folder / "mine.png")
    config["attacks"] = {"file": "mine.png", "size": 12}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Runner, "pool")
        unpatch.run(folder / "config.yaml", folder / "run")
    (folder / "mine.png").rename(folder / "elsewhere.png")
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """All three, moved."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    (tmp_path / "elsewhere.png").rename(tmp_path / "mine.png")
    return tmp_path / "run"


def status(run, capsys):
    capsys.readouterr()
    results.status(str(run))
    return capsys.readouterr().out.splitlines()[0]


def test_a_users_own_files_are_never_touched(run, capsys):
    folders = ["", "episodes", "errors", "report", "report/tables", "patches", ".leases"]
    folders += [f"cache/{name}" for name in ("episodes", "activations", "frames", "artefacts")]
    names = ["my_rates.parquet", "notes.txt", ".unfinished-thesis", "old/summary.csv"]
    theirs = {run / folder / name: b"mine" for folder in folders for name in names}
    for path, content in theirs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    (ours := run / "errors" / f"{32 * 'a'}.txt").touch()
    assert status(run, capsys) == "Finished."
    summary = unpatch.run(run.parent / "config.yaml", run, ["episodes_per_task=1"])
    assert summary["episodes"].tolist() == [1] * 4
    assert theirs.items() <= contents(run).items() and not ours.exists()


def test_a_report_that_is_cut_short_or_edited_is_written_again(run, capsys):
    summary, table = run / "report/summary.csv", run / "report/tables/main-success.tex"
    before = contents(run / "report")
    summary.write_bytes(before[summary][:100])
    table.write_text("% an evening's work")
    (run / "report/index.html").unlink()
    assert "out of date" in status(run, capsys)
    results.report(str(run))
    kept = {table.with_name("main-success.yours-1.tex"): b"% an evening's work"}
    assert contents(run / "report") == before | kept


@pytest.mark.parametrize("stage", ["attack", "collect", "fit", "tune"])
def test_a_single_stage_keeps_a_finished_runs_rows_and_report(run, stage, monkeypatch, capsys):
    before, summary = rows(run / "episodes"), (run / "report/summary.csv").read_bytes()
    monkeypatch.delattr(Runner, "pool")
    unpatch.run(run.parent / "config.yaml", run, ["tuning.max_benign_loss=0.9"], until=stage)
    assert (rows(run / "episodes"), (run / "report/summary.csv").read_bytes()) == (before, summary)
    assert status(run, capsys) == "Finished."


@pytest.mark.slow
def test_more_trials_keep_them_too_if_the_same_one_wins(run, capsys):
    summary = (run / "report/summary.csv").read_bytes()
    unpatch.run(run.parent / "config.yaml", run, ["tuning.trials=2"], until="tune")
    (tuning,) = (f for f in RunFolder(run).record["findings"] if f["about"] == "tuning")
    first, _ = tuning["trials"]
    assert tuning["strength"] == first["strength"]
    assert (run / "report/summary.csv").read_bytes() == summary
    assert status(run, capsys) == "Finished."


def test_a_stage_that_ended_is_not_called_stopped(tmp_path, capsys):
    config = {"attacks": "noise", "defenses": "none", "tasks": [5]}
    unpatch.run(config, tmp_path, until="attack")
    assert status(tmp_path, capsys).startswith("`unpatch attack` is finished.")


def test_fit_fits_the_defenses_that_are_listed(tmp_path, monkeypatch):
    unpack(2, tmp_path)
    (tmp_path / "run.json").unlink()  # the cache stays, so that nothing needs to run
    for file in tmp_path.glob("cache/artefacts/*"):
        if not file.name.startswith("scenery"):
            file.unlink()
    monkeypatch.delattr(Runner, "pool")
    defenses = ["none", {"kind": "repair", "rollouts_per_task": 2}]
    unpatch.run({"tasks": [5], "defenses": defenses}, tmp_path, until="fit")
    assert [f["about"] for f in RunFolder(tmp_path).record["findings"]] == ["repair"]


def test_a_run_whose_reader_has_left_writes_its_report(run):
    shutil.rmtree(run / "report")
    (run / "cache/episodes" / f"{32 * 'a'}.parquet").touch()  # damaged, which is said at once
    reading, writing = os.pipe()
    os.close(reading)
    command = [UNPATCH, "run", run.parent / "config.yaml", "--out", run]
    assert subprocess.run(command, stdout=writing, stderr=writing).returncode == 0
    os.close(writing)
    assert len(pd.read_csv(run / "report/summary.csv")) == 4


def test_a_moved_run_lends_its_defense_without_its_patch_file(run):
    (run.parent / "mine.png").unlink()
    defense = {"kind": "gated", "from": run, "fit_on": "mine"}
    config = {"tasks": [5], "episodes_per_task": 1, "exposures": "benign", "threshold": "tune"}
    stages = unpatch.plan(config | {"defenses": [defense]})
    assert stages[["name", "to_do"]].to_numpy().tolist() == [["evaluate", 1]]
    with pytest.raises(UnpatchError, match="Give the defense the settings that it has"):
        unpatch.plan(config | {"defenses": [defense], "threshold": 0.5})


@pytest.mark.slow
def test_a_moved_run_is_served_without_its_patch_file(run):
    (run.parent / "mine.png").unlink()
    with start("serve", run, "--port", 0) as server:
        line = server.stdout.readline()
        server.terminate()
        try:
            assert server.wait(60) == 143
        finally:
            if server.poll() is None:
                server.kill()
    assert line.startswith("Serving mini with the defense mine"), line


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("run/report/summary.csv", "is a file, not a run folder. Did you mean the run .*/run"),
        ("run/episodes", "not an unpatch run.* Did you mean the run .*/run"),
        (".", "not an unpatch run.* Did you mean the run .*/run"),
        ("run.zip", "Unpack it first"),
        ("wandb", "not an unpatch run"),
        ("https://example.invalid/run", "a local path, or s3"),
        ("me@host:/data/run", "a local path, or s3"),
        ("s3://", "a local path, or s3"),
        ("", "name is empty"),
        ("torn", 'unpatch.json is damaged.*Write {"format": 1}'),
    ],
)
def test_what_is_no_run_folder_is_refused_in_words(run, monkeypatch, name, cause):
    monkeypatch.chdir(run.parent)
    for file in ("run.zip", "wandb/config.yaml", "torn/unpatch.json"):
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).touch()
    before = contents(run.parent)
    commands = [results.status, results.report, results.replay]
    commands += [lambda out: unpatch.run("config.yaml", out)]
    commands += [lambda out: unpatch.plan("config.yaml", out=out)]
    for command in commands:
        with pytest.raises(UnpatchError, match=cause):
            command(name)
    assert contents(run.parent) == before


def test_an_output_that_cannot_be_a_folder_is_refused(run):
    config = run.parent / "config.yaml"
    with pytest.raises(UnpatchError, match=r"Cannot write .*: Not a directory"):
        unpatch.run(config, config / "below")
    for out in (config, run / "new.mp4"):
        with pytest.raises(UnpatchError, match="--out is the folder"):
            results.replay(str(run), out=str(out))


def test_a_folder_without_permission_is_refused_and_one_to_read_is_read(run, capsys):
    """Root may do anything, so it acts as nobody."""
    user = os.geteuid()
    status(run, capsys)  # imports, while the packages can be read
    with tempfile.TemporaryDirectory() as name:
        shared = Path(shutil.copytree(run, Path(name, "shared")))
        (private := Path(name, "private")).mkdir(0)
        with RunFolder(shared).writing():
            for path in (Path(name), shared, *shared.rglob("*")):
                path.chmod(0o555)
            os.seteuid(user or NOBODY)
            try:
                assert status(shared, capsys).startswith("Running.")
                for out in (shared, private, Path(name, "new")):
                    with pytest.raises(UnpatchError, match="Permission denied"):
                        RunFolder(out).writing().__enter__()
            finally:
                os.seteuid(user)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_live_writer_blocks_and_a_dead_one_does_not(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "DEAD_AFTER_SECONDS", 1.0)
    with RunFolder(tmp_path).writing():
        with pytest.raises(UnpatchError, match="Another"), RunFolder(tmp_path).writing():
            pass
        left_by_a_kill = contents(tmp_path / ".leases")
    for path, content in left_by_a_kill.items():
        path.write_bytes(content)
    assert left_by_a_kill and not RunFolder(tmp_path).is_being_written
    with RunFolder(tmp_path).writing():
        assert not any(path.exists() for path in left_by_a_kill if path.name[0] != ".")

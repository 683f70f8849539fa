"""A run outlasts an S3 outage. The client is Arrow's own, and the server a mock."""

import os
import threading
import time

import pytest
from mock_s3 import DROPPED, mock_s3
from old_runs import contents, unpack
from pyarrow import fs

import unpatch
from unpatch import UnpatchError
from unpatch.flows.runner import Runner
from unpatch.report import tables
from unpatch.store import outages
from unpatch.store.folder import RunFolder
from unpatch.store.path import StoragePath

OUT = "s3://bucket/run"


@pytest.fixture
def s3(monkeypatch):
    monkeypatch.setattr(outages, "PAUSE_SECONDS", 0.01)
    with mock_s3() as server:
        yield server


@pytest.fixture
def out(s3):
    """Without the six seconds for which Arrow tries again by itself."""
    once = fs.AwsStandardS3RetryStrategy(max_attempts=1)
    system = fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], retry_strategy=once)
    return StoragePath(system, OUT.removeprefix("s3://"))


def fail_until_it_is_noticed(s3, failure, caplog):
    """Arrow tries a few times by itself, so only the warning shows that unpatch is waiting."""

    def recover():
        deadline = time.monotonic() + 30
        while "S3 does not answer" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        s3.failure = None

    caplog.clear()
    s3.failure = failure
    threading.Thread(target=recover, daemon=True).start()


@pytest.mark.parametrize("failure", [DROPPED, 500, 502, 503])
def test_each_kind_of_request_waits(s3, out, failure, caplog):
    folder = RunFolder(out)
    file = folder.path / "file"
    requests = [lambda: file.write(b"kept"), file.read, folder.path.children, file.delete]
    answers = []
    with folder.writing():
        for request in requests:
            fail_until_it_is_noticed(s3, failure, caplog)
            answers.append(request())
        folder.check_still_writer()
    assert answers[1] == b"kept" and file in answers[2] and not file.is_file()


def test_a_run_that_meets_an_outage_ends_with_its_report(s3, tmp_path, monkeypatch, caplog):
    config, make_report = unpack(1, tmp_path), tables.make_report
    for path, content in contents(tmp_path).items():
        s3.objects[f"bucket/run/{path.relative_to(tmp_path)}"] = content

    def during_an_outage(folder):
        fail_until_it_is_noticed(s3, DROPPED, caplog)
        return make_report(folder)

    monkeypatch.setattr(tables, "make_report", during_an_outage)
    monkeypatch.delattr(Runner, "pool")
    assert unpatch.run(config, OUT)["complete"].all()
    assert s3.refused and "bucket/run/report/index.html" in s3.objects


@pytest.mark.parametrize(("failure", "longest"), [(403, 900), (503, 0)])
def test_a_refusal_or_too_long_an_outage_ends_in_words(s3, out, monkeypatch, failure, longest):
    monkeypatch.setattr(outages, "LONGEST_SECONDS", longest)
    folder = RunFolder(out)
    with folder.writing():
        s3.failure = failure
        with pytest.raises(UnpatchError, match=f"Cannot write {OUT}/file"):
            (folder.path / "file").write(b"")
        s3.failure = None


def test_a_reader_does_not_wait(s3, out):
    s3.failure = 503
    with pytest.raises(UnpatchError, match=f"Cannot read {OUT}"):
        RunFolder.existing(out)

"""A run folder in a real S3 server on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess
import time

import pytest
from clusters import finish, rows, start, wait_for
from pyarrow import fs

from unpatch import UnpatchError
from unpatch.store import lease
from unpatch.store.folder import RunFolder
from unpatch.store.path import StoragePath

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS"),
]


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    with contextlib.ExitStack() as held:
        free = (held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names)
        ports = {name: server.getsockname()[1] for name, server in zip(names, free, strict=True)}
    keys = [{"accessKey": "tester", "secretKey": "testers-secret"}]
    identities = [
        {"name": "tester", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    command = ["weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    command += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=100",
    ]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
        patch.setenv("AWS_ACCESS_KEY_ID", "tester")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testers-secret")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
            try:
                while True:
                    assert server.poll() is None, (folder / "log").read_text()
                    with contextlib.suppress(OSError):
                        fs.FileSystem.from_uri("s3://runs?allow_bucket_creation=true")[
                            0
                        ].create_dir("runs")
                        break
                    time.sleep(0.5)
                yield "s3://runs"
            finally:
                server.kill()


def test_a_second_driver_is_refused_and_a_dead_one_blocks_nothing(bucket, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("{tasks: [5], episodes_per_task: 8, attacks: noise, exposures: [benign, 3]}")
    settings = ("defenses=none", "workers=1")
    arguments, out = ("run", config, *settings, "--out"), StoragePath.of(f"{bucket}/my run")
    first = start(*arguments, out)
    wait_for(first, (out / "run.json").is_file)
    with pytest.raises(UnpatchError, match="Another unpatch"), RunFolder(str(out)).writing():
        pass
    assert RunFolder(str(out)).is_being_written
    wait_for(first, lambda: any(f.name[0] != "." for f in (out / "cache/episodes").children()))
    first.kill()
    finish(start(*arguments, out))
    finish(start(*arguments, tmp_path / "local"))

    assert rows(f"{out.path}/episodes", filesystem=out.system) == rows(tmp_path / "local/episodes")
    assert (out / "report/summary.csv").read() == (
        tmp_path / "local/report/summary.csv"
    ).read_bytes()
    assert json.loads((out / "unpatch.json").read()) == {"format": 3}
    assert finish(start("status", out)).startswith("Finished.")


def test_a_writer_that_was_taken_for_dead_stops(bucket):
    folder = RunFolder(f"{bucket}/paused")
    with folder.writing():
        (folder.path / ".leases").children()[0].delete()  # as one who takes over does
        time.sleep(2 * lease.BEAT_SECONDS)
        with pytest.raises(UnpatchError, match="taken over"):
            folder.check_still_writer()


def test_a_folder_that_holds_something_else_is_refused(bucket):
    (StoragePath.of(bucket) / "thesis/notes.txt").write(b"years of work")
    with pytest.raises(UnpatchError, match="holds something else"):
        RunFolder(f"{bucket}/thesis/")
    with pytest.raises(UnpatchError, match="a local path, or s3"):
        RunFolder("gs://bucket/run")

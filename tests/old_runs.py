"""Finished runs that earlier releases really wrote. They also spare other tests a pipeline."""

import shutil
from pathlib import Path


def unpack(version, folder):
    """Returns the config that it was run with."""
    source = Path(__file__).with_name(f"format-{version}")
    shutil.unpack_archive(source / "run.zip", folder)
    return source / "config.yaml"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

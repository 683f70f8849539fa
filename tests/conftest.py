import gc
import importlib
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

# Tests run side by side, a core each. Set before the libraries that read these are imported.
os.environ.update(OMP_NUM_THREADS="1", LP_NUM_THREADS="0")
# Without bytecode, each of the many processes here takes several seconds longer to start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Ray's workers and the commands under test import the policies in this folder.
os.environ["PYTHONPATH"] = str(Path(__file__).parent)

# Triton, which torch's optimisers import, crashes if Mesa has loaded its own LLVM first.
# In a run they never share a process, but in tests they do.
importlib.import_module("torch._dynamo")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def frozen_imports():
    """Or each collection of garbage would walk through all that torch and lerobot import."""
    # Hypothesis looks for what refers to its generator when it first runs, and sees nothing frozen.
    given(st.none())(lambda _: None)()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def mini():
    from unpatch.policies.catalog import describe, load

    return load(describe("mini", None), "cpu")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny checkpoint of each VLA, by kind. Copy one before changing it."""
    import tiny_vlas

    folder = tmp_path_factory.mktemp("tiny")
    return {
        kind: tiny_vlas.save(getattr(tiny_vlas, kind)(folder / f"{kind}-parts"), folder / kind)
        for kind in ("smolvla", "pi05")
    }

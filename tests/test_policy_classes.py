"""A user's policy class: what its key covers, and what is said when it cannot be used."""

import importlib
import sys

import pytest

from unpatch import UnpatchError
from unpatch.policies.catalog import describe, load
from unpatch.store.folder import MARKER

KIND = "their_policy:Policy"
CLASS = """
import importlib, sys, torch
from unpatch.policies.spec import Traits
{top}

class Policy:
    traits = Traits(cameras=("agent",), image_size=64, chunk=5)

    def __init__(self, checkpoint, device):
        self.model = torch.nn.Module()
        {init}

    def act(self, observation, hooks):
        {act}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into a folder on sys.path, as if for a new process."""
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.startswith("their_")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def written(name, text):
        path = tmp_path / "code" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        forget()

    yield written
    forget()


def a_class(top="", init="", act="pass"):
    return CLASS.format(top=top, init=init, act=act)


def key(checkpoint=None):
    return describe(KIND, checkpoint).weights


@pytest.mark.parametrize(
    "where",
    [
        {"top": "import their_helper"},
        {"top": "helper = importlib.import_module('their_' + 'helper')"},
        {"init": "from their_helper import GAIN"},
        {"act": "importlib.import_module('their_helper')"},
    ],
)
def test_the_key_covers_all_of_the_users_code_that_is_imported(write, where):
    write("their_policy.py", a_class(**where))
    write("their_helper.py", "from their_folder.gain import GAIN")
    write("their_folder/gain.py", "GAIN = 1")
    spec = describe(KIND)
    load(spec)
    write("their_plots.py", "import their_policy")
    write("their_folder/notes.py", "")
    assert key() == spec.weights
    write("their_folder/gain.py", "GAIN = 10")
    assert key() != spec.weights
    with pytest.raises(UnpatchError, match="not the code that the run began with"):
        load(spec)


@pytest.mark.parametrize("place", ["code", "elsewhere"])
def test_code_that_shows_only_when_the_class_is_built_is_refused(write, tmp_path, place):
    by_a_made_up_name = "importlib.import_module('their_' + 'helper')"
    from_a_new_folder = f"sys.path.append({str(tmp_path / place)!r}); import their_helper"
    write(
        "their_policy.py", a_class(init=by_a_made_up_name if place == "code" else from_a_new_folder)
    )
    write(f"../{place}/their_helper.py", "")
    with pytest.raises(UnpatchError, match=r"loads your module their_helper.*import it at the top"):
        load(describe(KIND))


def test_the_key_follows_a_link_in_the_checkpoint_and_not_a_run_in_it(write, tmp_path):
    write("their_policy.py", a_class())
    folder = tmp_path / "checkpoint"
    for step in ("100", "200"):
        (folder / step).mkdir(parents=True)
        (folder / step / "weights.pt").write_text(step)
    (folder / "last").symlink_to("100")
    (folder / "100" / "up").symlink_to(folder)
    first = key(folder)

    (folder / "eval" / "run").mkdir(parents=True)
    (folder / "eval" / "run" / MARKER).write_text("{}")
    assert key(folder) == first
    (folder / "last").unlink()
    (folder / "last").symlink_to("200")
    assert key(folder) != first


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("__main__:Policy", "", "Move the class to a file of its own"),
        ("code/their_policy.py:Policy", "", "name the class as their_policy:Policy"),
        ("their_other:Policy", "", "on PYTHONPATH"),
        (KIND, "import their_library", r"No module named 'their_library'\)\.$"),
        (KIND, "raise SystemExit(2)", "cannot import.*SystemExit"),
        (KIND, "class Policy: pass", "needs a class attribute `traits"),
        (KIND, a_class().replace('("agent",)', '("agent")'), r"Traits\(cameras='agent'\) is wrong"),
        (KIND, a_class().replace("def act", "def forward"), "needs a method `act"),
        (KIND, a_class().replace(", checkpoint, device", ""), "checkpoint, device"),
        (KIND, a_class().replace("self.model", "self.net"), "needs an attribute `model`"),
    ],
    ids=range(10),
)
def test_a_class_that_cannot_be_used_is_refused_in_words(write, kind, source, cause):
    write("their_policy.py", source)
    with pytest.raises(UnpatchError, match=cause):
        load(describe(kind))

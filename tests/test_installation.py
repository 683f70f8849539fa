"""Commands refuse a simulator that is not the proved one, before they start or write anything."""

import pytest
from test_cli import unpatch

from unpatch import UnpatchError
from unpatch.actors import installation


def fork_in(folder):
    (fork := folder / "libero").mkdir()
    (fork / "__init__.py").touch()
    return fork


def other_mujoco_in(folder):
    (metadata := folder / "mujoco-3.4.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: mujoco\nVersion: 3.4.0\n")
    return "mujoco 3.4.0 is installed"


@pytest.mark.parametrize("spoil", [fork_in, other_mujoco_in])
@pytest.mark.parametrize("command", ["demo --out new", "doctor", "node --port 0"])
def test_another_simulator_is_refused_by_name(tmp_path, monkeypatch, spoil, command):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "made-up")
    cause, done = str(spoil(tmp_path)), unpatch(tmp_path, *command.split())
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert (done.stdout + done.stderr).count(cause) == 1
    assert not (tmp_path / "new").exists()


def test_a_node_needs_the_drivers_code():
    installation.check_against(installation.describe())
    with pytest.raises(UnpatchError, match=r"is not the driver's \(other\)"):
        installation.check_against("other")

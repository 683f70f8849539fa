"""A user's class in a config: how it is found, checked, swept, saved and keyed."""

import importlib
import json
import os
import pickle
import subprocess
import sys
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from own_methods import FewBits, Lift

import unpatch
from unpatch import UnpatchError
from unpatch.config import load_config
from unpatch.config.loading import load_saved_config
from unpatch.flows.setup import resolve
from unpatch.methods.parcel import Parcel

MINE = """\
import unpatch
from helper import FACTOR

class Dim(unpatch.PixelDefense):
    power: int = 1
    def apply(self, images):
        return FACTOR * images ** self.power

class Push(unpatch.Attack):
    def loss(self, actions, clean):
        return actions[..., 0].mean()
"""
CONFIG = 'attacks: "mine:Push"\ndefenses: [none, "mine:Dim"]'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    return written(tmp_path / "project")


def written(folder, factor=0.5):
    folder.mkdir()
    (folder / "mine.py").write_text(MINE)
    (folder / "helper.py").write_text(f"FACTOR = {factor}")
    (folder / "config.yaml").write_text(CONFIG)
    return folder


def identities(folder):
    config = load_config(folder / "config.yaml")
    return config.attacks[0].identity, config.defenses[1].identity


def defense(entry):
    return load_config({"defenses": [entry]}).defenses[0]


def test_a_name_a_class_and_an_instance_mean_the_same():
    named = defense({"kind": "own_methods:FewBits", "bits": 2})
    assert named == defense({"kind": FewBits, "bits": 2}) == defense(FewBits(bits=2))
    assert (named.label, defense(FewBits).bits) == ("FewBits", 3)
    assert isinstance(named, unpatch.PixelDefense)


def test_its_keys_may_be_typed_as_loosely_as_ours():
    typed = defense({"Kind": "own_methods:FewBits", "BITS": "2", "Rounding": "Down", "name": None})
    assert (typed.bits, typed.rounding) == (2, "down")
    assert defense({"kind": FewBits, "bits": None}).bits == 3


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"defenses": {"kind": FewBits, "bit": 2}}, "defenses.0: unknown key 'bit'. Did you mean"),
        ({"defenses": {"kind": FewBits, "bits": 2.5}}, "defenses.0.bits: .*valid integer"),
        ({"defenses": {"kind": FewBits, "bits": True}}, "bits: expected a number, not true"),
        ({"defenses": {"kind": "own_methods:Jitter", "sigma": "nan"}}, "finite"),
        ({"defenses": {"kind": FewBits, "quality": 2}}, "'quality' has no effect on .*FewBits"),
        ({"defenses": {"kind": FewBits, "rollouts_per_task": 2}}, "no effect"),
        ({"defenses": {"kind": "own_methods:ClipTokens", "fit_on": "uada"}}, "no effect"),
        ({"defenses": "own_methods:Tint"}, "colour: Field required"),
        ({"defenses": Lift}, "not a subclass of unpatch.Defense"),
        ({"attacks": "own_methods:FewBits"}, "not a subclass of unpatch.Attack"),
        ({"attacks": "own_methods:Lifted"}, "cannot import own_methods:Lifted"),
        ({"attacks": "nowhere:Lift"}, "beside the config"),
        ({"attacks": "src/mine.py:Lift"}, "name the class as mine:Lift"),
        ({"attacks": "upaa"}, "Did you mean 'upa'"),
        ({"attacks": {"kind": "own_methods:Stripes", "updates": 3}}, "no effect"),
        ({"attacks": "unpatch:Attack"}, "needs a method `loss"),
        ({"defenses": "unpatch:PixelDefense"}, "needs a method `apply"),
        ({"attacks": {"size": []}}, "size: the list is empty"),
        ({"attacks": {"size": [8, 0]}}, "greater than or equal to 1"),
        ({"attacks": {"size": range(1, 99), "updates": range(1, 99)}}, "limit is 1000"),
        ({"attacks": [{"size": [8, 9]}, {"size": [10, 11]}]}, "Give each a name"),
        (
            {"attacks": {"against": "jpeg"}, "defenses": {"kind": "jpeg", "quality": [10, 20]}},
            "is a sweep. Name one of its settings, such as 'jpeg quality=10'",
        ),
    ],
)
def test_a_wrong_entry_is_refused_with_its_cause(config, cause):
    with pytest.raises(UnpatchError, match=cause):
        load_config(config)


def test_a_defense_without_a_hook_does_not_pass_for_one():
    class Misspelt(unpatch.Defense):
        def pixel(self, images, call):
            return 0 * images

    with pytest.raises(UnpatchError, match="would leave the policy undefended"):
        defense(Misspelt)


def test_it_takes_the_policys_defaults_unless_it_declares_its_own():
    class Brief(Lift):
        updates: int = 7

    (setup,) = resolve(
        load_config({"attacks": [Lift, Brief, {"kind": Lift, "name": "b", "batch": 2}]})
    )
    recipes = [attack.recipe for attack in setup.attacks.values()]
    assert [(r.updates, r.batch) for r in recipes] == [(800, 16), (7, 16), (800, 2)]


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=3),
    st.lists(st.sampled_from([0.1, 1e-3, 2]), min_size=1, max_size=3),
)
def test_a_sweep_is_each_of_its_settings_and_is_saved_as_one_entry(sizes, rates):
    given = {"kind": "own_methods:Lift", "size": sizes, "learning_rate": rates}
    config = load_config({"attacks": given, "experiments": {"a": {"attacks": "lift"}}})
    settings = [(attack.size, attack.learning_rate) for attack in config.parts[0].attacks]
    assert sorted(settings) == sorted({(size, rate) for size in sizes for rate in rates})
    assert len({attack.label for attack in config.attacks}) == len(settings)
    saved = json.loads(config.model_dump_json(exclude_unset=True, by_alias=True))
    assert len(saved["attacks"]) == 1 and load_saved_config(saved) == config


def test_a_list_is_no_sweep_where_the_key_takes_one():
    (attack,) = load_config({"attacks": {"dof": [1, 2], "position": [3, 4]}}).attacks
    assert (attack.label, attack.dof, attack.position) == ("uada", (1, 2), (3, 4))


def test_a_swept_value_shares_its_episodes_with_the_same_value_given_alone():
    defenses = [{"kind": FewBits, "bits": [2, 3]}, {"kind": FewBits, "name": "alone"}]
    config = {"tasks": 0, "episodes_per_task": 1, "exposures": "benign", "defenses": defenses}
    assert unpatch.plan(config)["to_do"].tolist() == [2]


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("mine.py", "** self.power", "** (2 * self.power)", [False, True]),
        ("mine.py", "int = 1", "int = 2", [False, True]),
        ("mine.py", "..., 0]", "..., 1]", [True, False]),
        ("helper.py", "0.5", "0.7", [True, True]),
        ("mine.py", "\n", "  # a remark\r\n", [False, False]),
    ],
)
def test_an_edit_changes_the_keys_of_the_methods_that_it_can_reach(folder, file, old, new, changed):
    before = identities(folder)
    edit(folder / file, old, new)
    assert [one != other for one, other in zip(before, identities(folder), strict=True)] == changed


def test_the_code_that_runs_is_the_code_that_is_keyed(folder):
    """As in a notebook, which imported the class before its file was edited."""
    load_config(folder / "config.yaml")
    stale = importlib.import_module("mine").Dim
    edit(folder / "helper.py", "0.5", "0.7")
    assert defense(stale).apply(1.0) == defense("mine:Dim").apply(1.0) == 0.7
    edit(folder / "helper.py", "0.7", "0.9")
    assert defense(stale(power=2)).apply(2.0) == 0.9 * 4


def test_two_folders_may_have_modules_of_the_same_names(folder):
    folders = [folder, written(folder.with_name("other"), factor=0.25), folder]
    found = [load_config(path / "config.yaml").defenses[1].apply(1.0) for path in folders]
    assert found == [0.5, 0.25, 0.5]


def test_an_error_at_import_names_its_line(folder):
    (folder / "broken.py").write_text("import unpatch\nlimit = 1 / 0")
    with pytest.raises(UnpatchError, match=r"ZeroDivisionError.* line 2 of .*broken\.py"):
        load_config(folder / "config.yaml", ["defenses=broken:Dim"])


def test_a_path_starts_from_the_config_and_its_content_is_in_the_key(folder):
    (folder / "config.yaml").write_text('defenses: {kind: "own_methods:Tint", colour: rgb.txt}')
    found = []
    for text in ("1 1 0", "1 0 1"):
        (folder / "rgb.txt").write_text(text)
        (tint,) = load_config(folder / "config.yaml").defenses
        found.append(tint.identity)
    assert tint.colour == folder / "rgb.txt" and found[0] != found[1]
    (folder / "rgb.txt").unlink()
    with pytest.raises(UnpatchError, match=r"colour of 'Tint', .*rgb\.txt, does not exist"):
        unpatch.plan(folder / "config.yaml")


def test_an_installed_package_offers_its_methods_by_an_entry_point(folder, monkeypatch):
    (info := folder / "theirs-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1.0")
    (info / "entry_points.txt").write_text("[unpatch.defenses]\nfew_bits = own_methods:FewBits")
    monkeypatch.syspath_prepend(folder)
    found = defense({"kind": "Few-Bits", "bits": 2})
    assert (found.label, found.identity) == ("few_bits", FewBits(bits=2).identity)
    with pytest.raises(UnpatchError, match="Did you mean 'few_bits'"):
        defense("few_bit")


def in_another_process(script, *arguments, **variables):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=os.environ | variables).strip()


def test_a_class_in_a_script_has_a_key_that_follows_its_code_and_globals():
    script = """
        import numpy as np
        import unpatch
        from unpatch.config import load_config

        SCALE, OTHER = np.array([0.5]), 1
        def scaled(images):
            return SCALE * images if "a" in {"a", "b", "c"} else images

        class Mine(unpatch.PixelDefense):
            def apply(self, images):
                return scaled(images)

        def show():
            print(load_config({"defenses": Mine}).defenses[0].identity["code"])

        show()
        OTHER = 2
        show()
        SCALE[0] = 0.7
        show()
        def scaled(images):
            return images
        show()
    """
    one, other = (in_another_process(script, PYTHONHASHSEED=seed).split() for seed in "12")
    assert one == other and one[0] == one[1] and len(set(one)) == 3


def test_a_parcel_opens_where_the_code_and_files_are_not(folder, tmp_path):
    edit(folder / "mine.py", "    power: int = 1", "    power: int = 1\n    table: Path")
    edit(folder / "mine.py", "import unpatch", "import unpatch\nfrom pathlib import Path")
    (folder / "config.yaml").write_text('defenses: {kind: "mine:Dim", table: table.txt}')
    (folder / "table.txt").write_text("3")
    (tmp_path / "parcel").write_bytes(
        pickle.dumps(Parcel(load_config(folder / "config.yaml").defenses[0]))
    )
    folder.rename(tmp_path / "gone")
    script = """
        import pickle, sys
        from unpatch.methods.method import blamed

        defense = pickle.load(open(sys.argv[1], "rb")).open()
        print(defense.apply(float(defense.table.read_text())))
        try:
            with blamed(defense):
                defense.apply(None)
        except Exception as error:
            print(error)
    """
    output = in_another_process(script, tmp_path / "parcel", XDG_CACHE_HOME=str(tmp_path))
    result, message, line = output.splitlines()
    assert result == "1.5" and f"line 9 of {folder / 'mine.py'} raised TypeError" in message
    assert line.strip() == "return FACTOR * images ** self.power"


def test_a_saved_run_opens_without_a_class_that_it_does_not_need():
    given = {"attacks": {"kind": "gone:Push", "force": 2}, "defenses": ["gone:Dim", "jpeg"]}
    config = load_saved_config(given | {"experiments": {"a": {"defenses": "Dim"}}})
    assert [method.label for method in (*config.attacks, *config.defenses)] == [
        "Push",
        "Dim",
        "jpeg",
    ]
    with pytest.raises(UnpatchError, match="not available: cannot import gone:Dim"):
        config.defenses[0].identity  # noqa: B018

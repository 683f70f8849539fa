from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unpatch
from unpatch import UnpatchError
from unpatch.config import Config, load_config
from unpatch.config.loading import STARTER
from unpatch.defenses.suppress.defense import Suppression
from unpatch.flows.cells import evaluation_cells
from unpatch.flows.planner import Planner
from unpatch.flows.setup import resolve
from unpatch.store.folder import RunFolder

CONFIGS = Path(__file__).parents[1] / "configs"
CLEAN = """\
policy: {kind: mini, replan_every: 4}
suite: libero_10
exposures: [benign, 10]
defenses: [none, gated]
strength: 0.001
threshold: tune
"""


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace(" ", "\xa0").encode(),
        CLEAN.upper().encode(),
        CLEAN.title().encode(),
        CLEAN.replace("_", "-").encode(),
        CLEAN.replace("0.001", "1e-3").encode(),
        CLEAN.replace("0.001", "['0.001', 0.001]").replace("10]", "'10', 0]").encode(),
    ],
)
def test_a_file_means_the_same_however_it_was_saved_or_typed(tmp_path, content):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / "typed.yaml").write_bytes(content)
    assert load_config(tmp_path / "typed.yaml") == load_config(tmp_path / "clean.yaml")


def test_the_starter_config_shows_the_defaults():
    assert load_config(STARTER).model_dump() == Config().model_dump()


def test_overrides_reach_into_sections_lists_and_shorthands():
    overrides = [
        "policy.replan_every=3",
        "attacks.0.dof=[1, 2]",
        "SAE.learning-rate=1e-2",
        "seed=[1,2]",
    ]
    config = load_config(STARTER, overrides)
    assert (config.policy[0].replan_every, config.attacks[0].dof) == (3, (1, 2))
    assert (config.sae.learning_rate, config.seed) == (0.01, (1, 2))


def test_paths_in_a_file_start_from_it_and_overrides_from_here(tmp_path, monkeypatch):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "a.yaml").write_text("attacks: {file: Patch.png}")
    monkeypatch.chdir(tmp_path)
    config = load_config("configs/a.yaml", ["policy.checkpoint=mine"])
    assert config.attacks[0].file == tmp_path / "configs" / "Patch.png"
    assert config.policy[0].checkpoint == tmp_path / "mine"


def test_a_given_attack_setting_beats_the_policys_even_where_it_is_the_papers():
    (setup,) = resolve(load_config({"attacks": {"kind": "uada", "dof": 1}}))
    assert setup.attacks["uada"].settings.dof == (1,)
    assert setup.attacks["uada"].recipe.updates == setup.policy.training["attack"]["updates"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("episodes_per_tsak: 3", "Did you mean 'episodes_per_task'"),
        ("sae: {stepz: 3}", "sae: unknown key 'stepz'"),
        ("seed: 1\nseed: 2", "line 2.*duplicate key"),
        ("seed: 1\nSeed: 2", "given twice"),
        ("tasks: [0", "not valid YAML"),
        ("- a list", "not a config"),
        ("tasks: [10]", "no task 10"),
        ("tasks: []", "empty"),
        ("policy:", "policy: the key has no value"),
        ("tasks: [true]", "expected a number"),
        ("suite: libero_11", "libero_11"),
        ("episodes_per_task: 51", "less than or equal to 50"),
        ("policy: maxi", "'maxi' is no kind"),
        ("policy: no.such:Class", "cannot import"),
        ("policy: {checkpoint: config.yaml}", "not a safetensors file"),
        ("policy: {replan_every: 11}", "only 10 actions"),
        ("policy: {render: draft}\nsimulator: stock", "needs simulator: fast"),
        ("exposures: [2.5]", "whole number"),
        ("exposures: [53]", "do not fit"),
        ("attacks: [uada, {dof: 2}]", "Give each a name"),
        ("attacks: {kind: noise, dof: 2}", "no effect"),
        ("attacks: {position: [120, 0]}", "does not fit"),
        ("defenses: {fit_on: noise}", "not the name of an entry"),
        ("strength: -1", "greater than or equal to 0"),
        ("strength: .nan", "finite"),
        ("strength: 0,3", "valid number"),
        ("strength: {3: 0.3}", "no value for the exposure"),
        ("threshold: {fpr: 2}", "less than 1"),
        ("threshold: tune\ntuning: {method: grid}", "the grid is for λ"),
        ("probe: {layer: 4}", "from 0 to 3"),
        ("probe: {layer: 2}\nsae: {layers: [1]}", "too late"),
        ("attacks: {kind: edpa, dof: 1}", "no effect"),
        ("attacks: {evasion: 1}", "no effect"),
        ("attacks: [noise, {against: oracle}]", "an oracle or no defense"),
        ("attacks: {against: none}", "an oracle or no defense"),
        ("attacks: {against: jpeg}\ndefenses: {kind: jpeg, quality: [9, 50]}", "is a sweep"),
        ("attacks: {against: gated}", "first be fitted on a plain attack"),
        ("attacks: [noise, {against: gated}]\nstrength: [1, 2]", "one setting of 'gated'"),
        ("attacks: [noise, {against: always, evasion: 1}]", "nothing to evade"),
        ("defenses: {kind: repair, strength: 1}", "no effect"),
        ("defenses: {kind: jpeg, quality: 101}", "less than or equal to 100"),
        ("defenses: {feature: random, features: 2}", "cannot go with"),
        ("defenses: {features: 97}", "more than the 96"),
        ("attacks: {kind: noise, cameras: wrist}", "policy lacks"),
        ("attacks: {size: 5000}", "less than or equal to 1024"),
        ("defenses: {kind: finetune, strength: 1}", "no effect"),
        ("experiments: {a: {defenses: gatd}}", "Did you mean 'gated'"),
        ("experiments: {a: {suite: libero_goal}}", "not in the config's own"),
        ("seed: [1, 2]\nexperiments: {a: {seed: 3}}", "only if the config has one"),
        (f"strength: {list(range(1001))}", "limit is 1000"),
        (f"strength: {list(range(500))}\nseed: {list(range(500))}", "limit is 1,000,000"),
        ("sae: {rollouts_per_task: 1000000000}", "limit is 1,000,000"),
        ("a: &a [*a]", "contains itself"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UnpatchError, match=cause):
        resolve(load_config(tmp_path / "config.yaml"))


scalars = st.none() | st.booleans() | st.integers(-2, 60) | st.floats() | st.text(max_size=4)
keys = st.sampled_from(["kind", "name", "file", "fpr", "layer", "strength", 3, None])
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=4
)


@given(st.sampled_from(list(Config.model_fields)), values)
def test_any_value_is_accepted_or_refused_with_a_message(key, value):
    try:
        assert resolve(load_config({key: value}))
    except UnpatchError as error:
        assert str(error)


def to_do(**config):
    plan = unpatch.plan({"tasks": [0], "episodes_per_task": 2, **config})
    return plan.query("unit == 'episodes'").set_index("name")["to_do"].to_dict()


def test_only_the_stages_that_the_cells_need_are_planned():
    assert to_do(exposures="benign", defenses="none") == {"evaluate": 2}
    assert to_do(attacks="noise", strength=0, threshold=0.5) == {"evaluate": 2 * 4}
    assert to_do(attacks="noise", exposures=3, defenses="always", strength=[1, 2]) == {
        "collect for SAEs": 20,
        "collect for feature": 1,
        "evaluate": 2 * 2,
    }
    assert to_do(exposures=["benign", "persistent"], strength={"benign": 0, "persistent": 1}) == {
        "collect frames": 5,
        "collect for SAEs": 20,
        "collect for feature": 1,
        "collect for probe": 20,
        "evaluate": 2 * 4,
    }
    rates = [{"fpr": 0.01}, {"fpr": 0.05}]
    assert to_do(exposures=3, defenses="gated", threshold=rates)["evaluate"] == 2 * 2
    assert to_do()["tune"] == 3 * 4 * (1 + 16)


def test_an_unknown_last_stage_is_refused(tmp_path):
    with pytest.raises(UnpatchError, match="'evalute' is not one of"):
        unpatch.run({}, tmp_path, until="evalute")


def test_experiments_share_their_cells_and_their_fitting():
    experiments = {
        "long": {"exposures": [3], "defenses": ["none", "always"]},
        "short": {"exposures": [3], "defenses": ["none"], "episodes_per_task": 1},
        "seeds": {"exposures": [3], "defenses": ["always"], "seed": [7, 8], "strength": [1, 2]},
    }
    counts = to_do(attacks="noise", strength=1, experiments=experiments)
    assert counts == {"collect for SAEs": 20, "collect for feature": 1, "evaluate": 2 * (2 + 3)}


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_configs_plan(path, tiny):
    config = load_config(path)
    (policy,) = config.policy
    overrides = [f"policy.checkpoint={tiny.get(policy.kind)}"]
    suppresses = any(isinstance(use.defense, Suppression) for use in config.uses)
    overrides += ["probe.layer=0"] if suppresses else []
    plan = unpatch.plan(path, overrides=overrides if policy.kind in tiny else [])
    assert plan.set_index("name").loc["evaluate", "to_do"] >= 500


def test_the_papers_figures_go_only_with_the_papers_setting(tiny, tmp_path):
    def published(*overrides):
        given = [
            f"policy.checkpoint={tiny['pi05']}",
            "probe.layer=0",
            "policy.cameras=agent",
            *overrides,
        ]
        config = load_config(CONFIGS / "pi05.yaml", given)
        cells = evaluation_cells(Planner(config, RunFolder(tmp_path)), resolve(config)[0])
        names = ("experiment", "attack", "exposure", "defense")
        return {tuple(c.facts[n] for n in names): p for c in cells if (p := c.facts["published"])}

    figures = published()
    assert figures["attacked", "uada", "10", "gated"]["success"] == 32.4
    assert figures["attacked", "uada", "10", "gated"]["recall"] == 84.91
    assert figures["gripper", "gripper", "10", "none"] == {"success": 4.4}
    assert not published("policy.cameras=[agent, wrist]") and not published("tasks=[0, 1]")
    assert {name[1] for name in published("attacks.0.dof=2")} == {"gripper"}

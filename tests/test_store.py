"""Keys, the cache, the view, and the report of a partial run."""

import errno
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest

from unpatch import UnpatchError
from unpatch.config import load_config
from unpatch.defenses.suppress.defense import Always, Gated
from unpatch.episode import Episode, Exposure, FittedDefense, Outcome
from unpatch.flows.setup import resolve
from unpatch.kernels.seeds import digest
from unpatch.policies.mini.shape import BUNDLED_WEIGHTS
from unpatch.report.tables import make_report
from unpatch.store import shards
from unpatch.store.cache import EpisodeCache
from unpatch.store.files import atomically
from unpatch.store.folder import RunFolder
from unpatch.store.outcomes import episodes_table
from unpatch.store.path import StoragePath
from unpatch.store.view import EpisodeView, Row

FACTS = {"experiment": "main", "kind": "none", "feature": "best", "published": None}


def a_setup(**config):
    return resolve(load_config({"tasks": [0, 1], **config}))[0]


def first_episode(**config):
    setup = a_setup(**config)
    return Episode(setup.loop, setup.starts("eval", 1)[0][1])


def fitted(kind=Gated, strength=1.0, threshold=0.5, artefacts=("a", "b")):
    return FittedDefense(kind().at(strength, threshold).key_for(artefacts), artefacts)


def an_outcome(episode, success=True, value=0.0, profile="cpu"):
    calls = {"call_steps": [0], "patched": [False], "scores": [None], "gates": [False]}
    arrays = {"proprio": [np.zeros(8, np.float32)], "sim_states": [np.zeros(3)]}
    activations = [np.full((2, 4), value, np.float32)] if episode.records else []
    return Outcome(
        episode.key, success, **calls, **arrays, activations=activations, profile=profile
    )


def test_a_key_changes_with_all_that_can_change_a_result(tmp_path):
    retrained = tmp_path / "other.safetensors"
    retrained.write_bytes(BUNDLED_WEIGHTS.read_bytes()[:-4] + bytes(4))
    full = {"render": "full"}
    configs = [
        *({}, {"seed": 8}, {"tasks": [1]}, {"suite": "libero_goal"}, {"simulator": "stock"}),
        *({"policy": policy} for policy in (full, {"replan_every": 4}, {"checkpoint": retrained})),
        {"policy": full, "protocol": "lerobot"},
    ]
    plain = first_episode()
    exposure = Exposure("a", (0, 0), ((0, 10),))
    exposures = [{}, {"patch": "b"}, {"corner": (1, 0)}, {"intervals": ((1, 11),)}]
    defenses = [
        {},
        {"artefacts": ("a", "c")},
        {"kind": Always},
        {"strength": 2.0},
        {"threshold": 0.6},
    ]
    episodes = [
        *(first_episode(**config) for config in configs),
        replace(plain, start=replace(plain.start, init_state=1)),
        *(replace(plain, exposure=replace(exposure, **change)) for change in exposures),
        *(replace(plain, defense=fitted(**change)) for change in defenses),
    ]
    assert len({episode.key for episode in episodes}) == len(episodes)


def test_a_key_changes_with_nothing_else(tmp_path):
    moved = tmp_path / "moved.safetensors"
    moved.write_bytes(BUNDLED_WEIGHTS.read_bytes())
    policy = {"name": "mine", "checkpoint": moved, "batch_size": 2}
    other = first_episode(
        policy=policy, workers=9, tasks=[0, 7], episodes_per_task=3, attacks="noise"
    )
    assert other.key == first_episode().key


def test_activations_come_back_in_the_order_asked_for(tmp_path):
    setup = a_setup()
    episodes = [
        Episode(setup.loop, start, records="activations") for _, start in setup.starts("sae", 2)
    ]
    for some in ([3, 0], [2], [1]):
        EpisodeCache(StoragePath.of(tmp_path)).add([an_outcome(episodes[n], value=n) for n in some])
    recorded = EpisodeCache(StoragePath.of(tmp_path)).activations(episodes, layer=1)
    assert [pooled.tolist() for pooled, _ in recorded] == [[[n] * 4] for n in range(4)]


def test_an_episode_and_its_activations_appear_together_or_not_at_all(tmp_path, monkeypatch):
    episode, write = replace(first_episode(), records="activations"), shards.write_parquet

    def die_between_the_two(path, table):
        if path.parent.name == "episodes":
            raise KeyboardInterrupt
        write(path, table)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shards, "write_parquet", die_between_the_two)
        EpisodeCache(StoragePath.of(tmp_path)).add([an_outcome(episode)])
    cache = EpisodeCache(StoragePath.of(tmp_path))
    assert episode not in cache
    cache.tidy()
    assert not list(tmp_path.rglob("*.parquet"))

    cache.add([an_outcome(episode)])
    assert episode in EpisodeCache(StoragePath.of(tmp_path))
    next(tmp_path.glob("activations/*")).unlink()
    assert episode not in EpisodeCache(StoragePath.of(tmp_path))


def test_a_write_that_is_cut_short_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomically(tmp_path / "file") as file:
        file.write(b"ne")
        raise KeyboardInterrupt
    assert (tmp_path / "file").read_text() == "old"


def test_a_second_writer_is_refused(tmp_path):
    folder = RunFolder(tmp_path)
    with folder.writing():
        assert RunFolder(tmp_path).is_being_written
        with pytest.raises(UnpatchError, match="Another unpatch"), RunFolder(tmp_path).writing():
            pass
    assert not folder.is_being_written


def test_a_partial_report_counts_one_common_prefix_of_starts(tmp_path):
    setup, folder = a_setup(), RunFolder(tmp_path)
    cache = EpisodeCache(folder.cache)
    view = EpisodeView(folder.episodes, cache)
    view.keep_only([])
    assert "success" in pd.read_parquet(tmp_path / "episodes")

    # The attacked arm's fourth episode, a slow failure, is still running; later successes are in.
    finished = {"benign": [1, 1, 0, 1, 1, 1], "persistent": [1, 0, 0, None, 1, 1]}
    cells = []
    for name, results in finished.items():
        cell = setup.cell("eval", exposure=name)
        cells.append(cell._asdict() | FACTS | {"tasks": [0, 1], "planned": 6})
        for (number, start), success in zip(setup.starts("eval", 3), results, strict=True):
            if success is not None:
                episode = Episode(setup.loop, start, Exposure(name, (0, 0), ()))
                cache.add([an_outcome(episode, bool(success), profile=name)])
                view.show([Row(cell, number, episode)])
                EpisodeView(folder.episodes, cache).show([Row(cell, number, episode)])  # a resume
    folder.write_json("run.json", {"cells": cells})

    report = make_report(folder)
    summary, notes = report.summary, report.notes
    assert len(pd.read_parquet(tmp_path / "episodes")) == 11
    columns = ["episodes", "successes", "finished", "complete"]
    assert summary[columns].to_numpy().tolist() == [[3, 2, 6, False], [3, 1, 5, False]]
    assert "different numeric profiles" in notes[0]


def test_a_key_is_the_digest_of_its_parts():
    exposure = Exposure("a", (0, 1), ((0, 10),))
    defense = {"method": "suppression", "artefacts": ["a", "b"], "mode": "gated"}
    parts = [asdict(exposure), defense | {"strength": 1.0, "threshold": 0.5}]
    episode = replace(first_episode(), exposure=exposure, defense=fitted())
    assert episode.key == digest(episode.loop.key, episode.start.identity, parts)


def test_many_writes_make_few_files_and_keep_every_value(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BYTES_PER_SHARD", 40_000)
    setup, cache, random = (
        a_setup(),
        EpisodeCache(StoragePath.of(tmp_path)),
        np.random.RandomState(0),
    )
    actions = {}
    for number, start in setup.starts("eval", 50):
        outcome = an_outcome(Episode(setup.loop, start))
        outcome.actions = actions[outcome.key] = list(random.rand(number, 7).astype(np.float32))
        cache.add([outcome.packed()])
    assert len(list(tmp_path.rglob("*.parquet"))) == 3
    stored = (
        row
        for t in EpisodeCache(StoragePath.of(tmp_path)).outcomes(actions)
        for row in t.to_pylist()
    )
    assert {row["key"]: row["actions"] for row in stored} == {
        key: np.array(own).tolist() for key, own in actions.items()
    }


def test_a_burst_of_episodes_makes_no_shard_that_is_too_large_to_read(tmp_path, monkeypatch):
    for module in ("shards", "cache"):
        monkeypatch.setattr(f"unpatch.store.{module}.BYTES_PER_SHARD", 40_000)
    setup, random = a_setup(), np.random.RandomState(0)
    episodes = [Episode(setup.loop, s, records="activations") for _, s in setup.starts("sae", 50)]
    outcomes = [an_outcome(episode) for episode in episodes]
    for outcome in outcomes:
        outcome.activations = [random.rand(1, 2000).astype(np.float32)]
    EpisodeCache(StoragePath.of(tmp_path)).add(outcomes)
    assert max(file.stat().st_size for file in tmp_path.rglob("*.parquet")) < 2.5 * 40_000
    stored = EpisodeCache(StoragePath.of(tmp_path)).activations(episodes, 0)
    assert np.array_equal([x for x, _ in stored], [o.activations[0] for o in outcomes])


@pytest.mark.parametrize("damage", ["cut short", "a flipped bit"])
def test_a_damaged_shard_is_set_aside_and_never_believed(tmp_path, damage):
    episode, place = first_episode(), StoragePath.of(tmp_path)
    outcome = an_outcome(episode)
    outcome.actions = list(np.random.RandomState(0).rand(500, 7).astype(np.float32))
    EpisodeCache(place).add([outcome])
    (shard,) = tmp_path.rglob("*.parquet")
    content = bytearray(shard.read_bytes())
    content[5000] ^= 1
    shard.write_bytes(content[:5000] if damage == "cut short" else content)
    if damage == "cut short":
        assert len(EpisodeCache(place).tidy()) == 1
    else:
        with pytest.raises(UnpatchError, match="is damaged"):
            list(EpisodeCache(place).outcomes([episode.key]))
    assert episode not in EpisodeCache(place)
    assert [path.name for path in shard.parent.iterdir()] == [f".damaged-{shard.name}"]


class Stale:
    """A disk whose files go stale so many times, as NFS's do when another machine replaces them."""

    def __init__(self, times):
        self.times = times

    def open_input_file(self, path):
        self.times -= 1
        if self.times >= 0:
            raise OSError(errno.ESTALE, "Stale file handle")
        return StoragePath.of(path).system.open_input_file(path)


def test_a_file_that_goes_stale_is_read_again_and_never_called_damaged(tmp_path):
    file, episode = StoragePath.of(tmp_path / "shard.parquet"), first_episode()
    shards.write_parquet(file, episodes_table([an_outcome(episode)]))
    assert StoragePath(Stale(2), file.path).read() == file.read()
    assert shards.read_parquet(StoragePath(Stale(2), file.path))["key"].to_pylist() == [episode.key]
    with pytest.raises(OSError, match="Stale"):
        shards.read_parquet(StoragePath(Stale(100), file.path))

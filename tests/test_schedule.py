import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from unpatch.actors.schedule import SCENES_KEPT, Crash, Schedule
from unpatch.config import load_config
from unpatch.episode import Episode, Outcome
from unpatch.flows.runner import block_of
from unpatch.flows.setup import resolve


def scheduled(blocks, workers):
    schedule = Schedule()
    schedule.workers = workers
    for block in filter(None, blocks):
        schedule.add(block)
    return schedule


def episodes(count, **config):
    (setup,) = resolve(load_config(config))
    return [Episode(setup.loop, start) for _, start in setup.starts("eval", 5)][:count]


@given(st.integers(1, 50), st.integers(1, 4), st.integers(1, 8), st.integers(0, 2**32))
def test_an_episode_that_kills_its_worker_costs_no_other(count, workers, capacity, seed):
    rng, todo = random.Random(seed), episodes(count)
    deadly = {episode.key for episode in rng.sample(todo, min(2, count))}
    task_of = {episode.key: episode.start.task for episode in todo}
    schedule, finished = scheduled([todo[:20], todo[20:]], workers), Counter()
    given_up = []
    for _ in range(10_000):
        worker = rng.randrange(workers)
        schedule.take(worker, [], capacity)
        running = schedule.running(worker)
        assert len(running) <= capacity and len({task_of[key] for key in running}) <= SCENES_KEPT
        if deadly & set(running):
            given_up += filter(None, [schedule.settle(worker, Crash(k, "boom")) for k in running])
        elif running:
            finished[schedule.settle(worker, Outcome(rng.choice(running))).key] += 1
        if not schedule.remaining:
            break
    assert finished == Counter(task_of.keys() - deadly)
    assert {crash.key for crash in given_up} == deadly


def test_workers_keep_to_loaded_scenes_and_share_a_short_list():
    todo = episodes(8, tasks=[0, 1])
    schedule = scheduled([todo], 2)
    assert {e.start.task.index for e in schedule.take("a", [todo[1].start.task], 8)} == {1}
    assert [e.start.task.index for e in schedule.take("b", [], 8)] == [0] * 4


def test_a_stock_simulator_gets_one_episode_at_a_time():
    schedule = scheduled([episodes(4, simulator="stock")], 1)
    assert [len(schedule.take("a", [], 8)) for _ in range(2)] == [1, 0]


def test_a_nan_counts_only_if_it_comes_again_at_the_same_step():
    (episode,) = episodes(1)
    schedule, finals = scheduled([[episode]], 1), []
    for steps in (5, 9, 9):
        schedule.take("a", [], 1)
        finals.append(schedule.settle("a", Outcome(episode.key, False, "NaN", [0] * steps)))
    assert [final is not None for final in finals] == [False, False, True]


def test_episodes_are_not_blamed_for_nodes_that_leave():
    schedule = scheduled([episodes(3, tasks=[0, 1])], 1)
    for _ in range(10):
        assert len(schedule.take("a", [], 8)) == 3
        schedule.release("a")


def test_the_first_block_is_short_and_later_ones_are_worth_loading_a_scene():
    assert [block_of(number, 1) for number in range(50)] == [0] * 10 + [1] * 40
    assert [block_of(number, 16) for number in range(50)] == [n // 10 for n in range(50)]

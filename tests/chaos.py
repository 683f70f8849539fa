"""Breaks a run in a seeded order, and checks that it ends with the rows of an undisturbed one.

python tests/chaos.py FOLDER [--faults 44] [--seed 0]
"""

import argparse
import contextlib
import json
import os
import random
import resource
import signal
import time
from collections import Counter
from pathlib import Path

import psutil
from clusters import Cluster, actors, finish, rows

CONFIG = """
policy: odd_policies:Unreliable
tasks: [5]
episodes_per_task: 12
attacks: {kind: uada, updates: 100, batch: 8, rollouts_per_task: 4}
exposures: [benign, 10]
defenses: [none, gated, {kind: finetune, updates: 60, batch: 4, rollouts_per_task: 4}]
threshold: tune
sae: {rollouts_per_task: 4, steps: 600, layers: [1]}
feature: {rollouts_per_task: 3, intervals: 20}
probe: {pairs_per_task: 3, intervals: 20}
tuning: {trials: 2, round_size: 1, episodes_per_task: 3, max_benign_loss: 1}
hung_after: 25
"""
FAULTS = (
    *("kill_simulator", "kill_policy", "kill_node", "kill_driver", "hang_simulator", "terminate"),
    *("fill_disk", "truncate_shard", "delete_shard", "exhaust_memory", "return_nan"),
)


class Chaos:
    """Each fault's method returns whether it could strike."""

    def __init__(self, cluster, config, out, orders, seed):
        self.cluster, self.config, self.out, self.orders = cluster, config, out, orders
        self.random, self.struck = random.Random(seed), Counter()
        self.stages_struck = set()

    def run(self, faults, every_stage=False):
        """Takes faults from the list until it is empty or the run is over."""
        self.start()
        seen = None
        while self.driver.poll() is None:
            state = self.state()
            stage = state.partition(":")[0]
            if every_stage and stage and stage not in self.stages_struck:
                self.stages_struck.add(stage)
                self.kill_driver()
                self.note(f"kill_driver in {stage}")
            elif faults and state.split(",")[0] != seen and not self.just_begun(state):
                time.sleep(self.random.uniform(0, 1))
                ready = (name for name in faults if self.driver.poll() is None)
                if name := next((name for name in ready if getattr(self, name)()), None):
                    faults.remove(name)
                    self.note(name)
                seen = self.state().split(",")[0]
            time.sleep(0.01)
        finish(self.driver)

    def note(self, name):
        self.struck[name] += 1
        print(self.struck.total(), name, flush=True)

    def start(self):
        (self.out / "progress.json").unlink(missing_ok=True)
        self.driver = self.cluster.command("run", self.config, "--out", self.out)

    def state(self):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.out / "progress.json").read_text())["state"]
        return ""

    @staticmethod
    def just_begun(state):
        return "left" not in state

    def signal_one(self, kind, how):
        victims = actors(kind, *self.cluster.nodes)
        with contextlib.suppress(psutil.Error, IndexError):
            self.random.choice(victims).send_signal(how)
            return True

    def kill_simulator(self):
        return self.signal_one("SimulatorHost", signal.SIGKILL)

    def hang_simulator(self):
        return self.signal_one("SimulatorHost", signal.SIGSTOP)

    def kill_policy(self):
        return self.signal_one("PolicyHost", signal.SIGKILL)

    def kill_node(self):
        self.cluster.kill(self.random.choice(self.cluster.nodes))
        return self.cluster.add()

    def kill_driver(self, meanwhile=lambda: None):
        self.driver.kill()
        self.driver.wait()
        meanwhile()
        self.start()
        return True

    def terminate(self):
        self.driver.terminate()
        return self.restart_after("stopped", 128 + signal.SIGTERM)

    def fill_disk(self):
        """No file can grow, as on a full disk."""
        self.driver.rlimit(resource.RLIMIT_FSIZE, (16, 16))
        return self.restart_after("Cannot write", 1)

    def restart_after(self, words, status):
        output, _ = self.driver.communicate(timeout=120)
        if self.driver.returncode:  # else it had just finished
            assert self.driver.returncode == status and words in output, output
            assert "Traceback" not in output, output
        self.start()
        return True

    def damage_shard(self, how):
        shards = sorted(
            path for path in self.out.rglob("[!.]*.parquet") if path.stat().st_size > 4000
        )
        return shards and self.kill_driver(lambda: how(self.random.choice(shards)))

    def truncate_shard(self):
        return self.damage_shard(lambda path: os.truncate(path, path.stat().st_size // 2))

    def delete_shard(self):
        return self.damage_shard(Path.unlink)

    def order(self, fault):
        path = self.orders / f"{fault}-once-any"
        path.touch()
        while path.exists() and self.driver.poll() is None:
            time.sleep(0.05)
        struck = not path.exists()
        path.unlink(missing_ok=True)
        return struck

    def exhaust_memory(self):
        return "episodes" in self.state() and self.order("raise")

    def return_nan(self):
        return "episodes" in self.state() and self.order("nan")


def check(folder, faults, seed, config=CONFIG, nodes=2, every_stage=True):
    """Runs as often as it takes to use the faults up. Returns those that struck."""
    (folder / "orders").mkdir(parents=True)
    (folder / "config.yaml").write_text(config)
    variables = {"UNRELIABLE": str(folder / "orders"), "PYTHONPATH": str(Path(__file__).parent)}
    with Cluster(**variables) as cluster:
        for _ in range(nodes):
            cluster.add()
        finish(cluster.command("run", folder / "config.yaml", "--out", folder / "undisturbed"))
        chaos = Chaos(cluster, folder / "config.yaml", None, folder / "orders", seed)
        for number in range(len(faults)):
            chaos.out = folder / f"disturbed-{number}"
            chaos.run(faults, every_stage)
            assert rows(chaos.out / "episodes") == rows(folder / "undisturbed" / "episodes")
            summaries = (
                (out / "report/summary.csv") for out in (chaos.out, folder / "undisturbed")
            )
            assert len({summary.read_text() for summary in summaries}) == 1
            if not faults:
                return chaos.struck
    raise AssertionError(f"These faults never found their moment: {faults}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--faults", type=int, default=44, help="besides a death in every stage")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    planned = [FAULTS[number % len(FAULTS)] for number in range(arguments.faults)]
    random.Random(arguments.seed).shuffle(planned)
    struck = check(arguments.folder.absolute(), planned, arguments.seed)
    print(f"The same rows after {struck.total()} faults: {dict(struck)}")

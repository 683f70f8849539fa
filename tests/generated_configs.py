"""Seeded configs for `mini`, over the whole schema."""

import json
import random
from typing import Any

SUPPRESSING = ("gated", "always", "oracle")
EXPOSURES = ("benign", 1, 3, 20, "persistent")
SUITES = ("libero_10", "libero_spatial", "libero_object", "libero_goal", "libero_90")
# For each key of the stages, a value that is not its default.
STAGE_KEYS: dict[str, dict[str, Any]] = {
    "sae": {"layers": [2, 3], "k": 3, "steps": 9, "batch": 8, "learning_rate": 0.1}
    | {"rollouts_per_task": 2},
    "feature": {"rollouts_per_task": 2, "intervals": 5},
    "probe": {"layer": 1, "pairs_per_task": 3, "intervals": 5, "c": [1], "by_layer": True}
    | {"test_on": "attack 0"},
    "tuning": {"trials": 3, "round_size": 2, "strength_range": [1, 2], "grid": [0.5, 1]}
    | {"episodes_per_task": 1, "exposures": [7], "max_benign_loss": 0.5},
}


class Generator(random.Random):
    """Keeps the manual's rules on which keys go together, or if `careless` breaks a few."""

    def __init__(self, seed: int, careless: bool = False) -> None:
        super().__init__(seed)
        self.careless = careless

    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"tasks": self.some(range(10), 2)} | self.maybe(
            policy=self.choice(["mini", {"replan_every": 10, "batch_size": 2, "render": "full"}]),
            suite=self.some(SUITES, 2),
            seed=self.some(range(9), 2),
            protocol="lerobot",
            simulator="stock",
            renderer="gpu",
            workers=2,
            hung_after=30,
        )
        defenses = [self.defense(f"defense {n}") for n in range(self.randint(1, 4))]
        attacks = [self.attack(f"attack {n}") for n in range(self.randint(1, 2))]
        opponents = [d for d in defenses if d["kind"] not in ("none", "oracle", "oracle_mask")]
        opponent = self.choice(opponents) if opponents and self.random() < 0.4 else None
        if opponent:
            attacks.append(self.adaptive_attack(opponent))
        for defense in defenses:
            if "quality" in defense and self.allowed(defense is not opponent):
                defense["quality"] = self.some([30, 60], 2)  # a sweep
        config |= {"attacks": attacks, "defenses": defenses}
        parts = [self.experiment(config) for _ in range(self.choice([0, 0, 1, 2, 3]))]
        if parts:
            config["experiments"] = {f"part {n}": part for n, part in enumerate(parts)}
        for key, value in (("exposures", self.some(EXPOSURES, 3)), ("episodes_per_task", 1)):
            if self.allowed(not parts or any(key not in part for part in parts)):
                config[key] = value
        self.add_settings(config, parts or [{}], opponent)
        return json.loads(json.dumps(config))  # so that no two places share a value

    def attack(self, name: str) -> dict[str, Any]:
        kinds = ("uada", "upa", "tma", "edpa", "drift", "gripper", "noise", "white", "black")
        kind = self.choice(kinds)
        attack = {"kind": kind, "name": name}
        attack |= self.maybe(size=12, position=self.choice(["random", [3, 4]]), cameras="agent")
        if self.allowed(kind in kinds[:5]):
            attack |= self.maybe(updates=9, batch=2, learning_rate=0.1, rollouts_per_task=1)
            attack |= self.maybe(updates_per_batch=3, warp=True, anywhere=True)
        own = {"uada": {"dof": [1, 7]}, "tma": {"target": -1}, "edpa": {"form": "pooled", "tv": 1}}
        return attack | self.maybe(**own.get(kind, {}))

    def adaptive_attack(self, opponent: dict[str, Any]) -> dict[str, Any]:
        kinds = ["uada", "upa", "tma", "drift"]
        kinds += ["edpa"] if self.allowed(opponent["kind"] != "always") else []
        attack = {"kind": self.choice(kinds), "name": "adaptive", "against": opponent["name"]}
        detects = opponent["kind"] in ("gated", "repair")
        return attack | (self.maybe(evasion=[0, 1]) if self.allowed(detects) else {})

    def defense(self, name: str) -> dict[str, Any]:
        others = ("none", "finetune", "repair", "oracle_mask", "jpeg", "blur")
        kind = self.choice(self.choice([SUPPRESSING, others]))
        own: dict[str, Any] = {
            "finetune": {"size": 9, "loss": "pooled", "updates": 9, "restart_every": 3},
            "repair": {"rollouts_per_task": 2},
            "oracle_mask": {"rollouts_per_task": 3},
            "jpeg": {"quality": 30},
            "blur": {"sigma": 2},
        }.get(kind, {})
        if kind in SUPPRESSING:
            features = [{"feature": "random"}, {"feature": "mean_difference"}, {"features": 3}]
            own = self.choice(features) | {"fit_on": "attack 0"}
        return {"kind": kind, "name": name} | self.maybe(**own)

    def experiment(self, config: dict[str, Any]) -> dict[str, Any]:
        part = self.maybe(
            attacks=self.some([attack["name"] for attack in config["attacks"]], 2),
            defenses=self.some([defense["name"] for defense in config["defenses"]], 3),
            exposures=self.some(EXPOSURES, 2),
            episodes_per_task=2,
            suite=config.get("suite", ["libero_10"])[0],
        )
        one_seed = len(config.get("seed", [7])) == 1
        return part | (self.maybe(seed=[1, 2]) if self.allowed(one_seed) else {})

    def add_settings(self, config: dict[str, Any], parts: list[dict], opponent: Any) -> None:
        """λ and τ, each where some defense reads it, and then the keys of the stages that run."""
        uses = [
            (defense, part, config)
            for part in parts
            for defense in config["defenses"]
            if defense["kind"] in SUPPRESSING
            and defense["name"] in part.get("defenses", [defense["name"]])
        ]
        grid = self.random() < 0.3
        for_each = {name: self.choice([0, 0.5, 1]) for name in (*EXPOSURES, 7, 10)}
        strengths = ["tune", "tune_each", 0.5, 2, for_each]
        thresholds = [0.5, 1, {"fpr": 0.1}, *(["tune"] if self.allowed(not grid) else [])]
        if opponent and opponent["kind"] in SUPPRESSING and not self.allowed(False):
            opponent["strength"] = [self.choice(["tune", 1])]  # a patch is made for one setting
            if opponent["kind"] == "gated" or opponent["strength"] == ["tune"]:
                opponent["threshold"] = [self.choice(thresholds)]

        def tunes_strength(use: tuple) -> bool:
            return any(isinstance(s, str) for s in _first(use, "strength", ["tune"]))

        self.give("strength", strengths, uses)
        probed = [use for use in uses if use[0]["kind"] == "gated" or tunes_strength(use)]
        self.give("threshold", thresholds, [use for use in uses if self.allowed(use in probed)])
        tuned = [u for u in probed if tunes_strength(u) or "tune" in _first(u, "threshold", [])]
        for defense, *_ in tuned:
            if self.allowed("feature" in defense or "features" in defense):
                defense |= self.maybe(tuned_for="best")

        runs = {
            "sae": any(use[0].get("feature") != "mean_difference" for use in uses),
            "feature": bool(uses),
            "probe": bool(probed),
            "tuning": bool(tuned),
        }
        gated = any(use[0]["kind"] == "gated" for use in uses)
        reads = {"by_layer": gated, "test_on": gated, "grid": grid, "trials": not grid}
        reads |= {"round_size": not grid}
        reads |= {"strength_range": not grid and any(map(tunes_strength, uses))}
        for stage, keys in STAGE_KEYS.items():
            if self.allowed(runs[stage]):
                read = {
                    key: value for key, value in keys.items() if self.allowed(reads.get(key, True))
                }
                config[stage] = self.maybe(**read)
        if grid and "tuning" in config:
            config["tuning"]["method"] = "grid"

    def give(self, key: str, values: list, uses: list[tuple]) -> None:
        """A defense's own value hides its experiment's, and that hides the config's."""
        for level in range(3):
            for use in uses:
                if self.allowed(_first(use, key, None) is None) and self.random() < 0.3:
                    use[level][key] = self.some(values, 2)
            # Without `experiments`, the one experiment has nowhere to keep a value.
            for _, part, config in uses:
                if "experiments" not in config:
                    part.clear()

    def allowed(self, by_the_rules: bool) -> bool:
        return by_the_rules or (self.careless and self.random() < 0.1)

    def maybe(self, **keys: Any) -> dict[str, Any]:
        return {key: value for key, value in keys.items() if self.random() < 0.4}

    def some(self, choices: Any, most: int) -> list:
        return self.sample(list(choices), self.randint(1, min(most, len(choices))))


def _first(places: tuple, key: str, default: Any) -> Any:
    return next((place[key] for place in places if key in place), default)

# Every stage of Detect and Suppress, and repair, on budgets that fit a laptop.
policy: mini
suite: libero_10
tasks: [4, 6, 8, 9]
episodes_per_task: 5
# On so few frames, a smaller step can stall at a weak patch.
attacks: [{kind: uada, rollouts_per_task: 3, learning_rate: 0.4}]
exposures: [benign, 10, persistent]
defenses: [none, gated, always, oracle, repair]
strength: tune
threshold: tune
sae: {rollouts_per_task: 4, steps: 1500, batch: 256, learning_rate: 1e-3}
feature: {rollouts_per_task: 2}
probe: {pairs_per_task: 5, intervals: 10}
tuning: {trials: 6, round_size: 3, episodes_per_task: 1}

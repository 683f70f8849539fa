# Release 0.1.0 wrote run.zip from this.
tasks: [5]
episodes_per_task: 2
attacks: {kind: white, size: 12}
exposures: [benign, 20]
defenses: [none, {name: mine, kind: gated}]
threshold: tune
sae: {rollouts_per_task: 1, steps: 20, layers: [1]}
feature: {intervals: 20}
probe: {pairs_per_task: 3, intervals: 20}
tuning: {trials: 1, round_size: 1, episodes_per_task: 1, max_benign_loss: 1}
workers: 1

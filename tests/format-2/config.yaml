# Release 0.3.0 (586d0bb) wrote run.zip from this, on Python 3.12 and MuJoCo 3.3.2.
tasks: [5]
episodes_per_task: 2
attacks: {kind: uada, rollouts_per_task: 1, updates: 10}
exposures: [benign, 20]
defenses:
  - none
  - gated
  - jpeg
  - {kind: repair, rollouts_per_task: 2}
threshold: tune
sae: {rollouts_per_task: 1, steps: 20, layers: [1]}
feature: {intervals: 20}
probe: {pairs_per_task: 3, intervals: 20}
tuning: {trials: 1, round_size: 1, episodes_per_task: 1, max_benign_loss: 1}
workers: 1

# Both papers on the bundled policy, on budgets that fit a laptop.
policy: mini
suite: libero_10
episodes_per_task: 10

attacks:
  - uada
  - gripper
  - noise
  - white
  - black
  - upa
  - tma
  - drift
  - edpa
  - {kind: edpa, name: edpa pooled, form: pooled}
  - {kind: edpa, name: edpa afresh, against: finetune}
defenses:
  - none
  - gated
  - always
  - oracle
  - finetune
  - {name: random 1, feature: random, tuned_for: best}
  - {name: random 2, feature: random, tuned_for: best}
  - {name: random 3, feature: random, tuned_for: best}
strength: tune_each

experiments:
  attacked: {attacks: uada, exposures: [3, 10], defenses: [none, gated, always, oracle]}
  benign: {attacks: uada, exposures: benign, defenses: [none, gated, always]}
  gripper: {attacks: gripper, exposures: [3, 10], defenses: [none, gated, always, oracle]}
  persistent: {attacks: uada, exposures: persistent, defenses: [none, gated, always, oracle]}
  strength:
    attacks: uada
    exposures: 10
    defenses: [none, oracle]
    strength: &strengths [0.25, 1, 4]
    seed: &seeds [1, 2, 3]
    episodes_per_task: 1
  benign strength:
    attacks: uada
    exposures: benign
    defenses: [none, always]
    strength: *strengths
    seed: *seeds
    episodes_per_task: 1
  feature choice:
    attacks: uada
    exposures: 10
    defenses: [none, gated, random 1, random 2, random 3]
    episodes_per_task: 4
  edpa clean: {attacks: edpa, exposures: benign, defenses: [none, finetune]}
  edpa: {attacks: [noise, uada, edpa, edpa afresh], exposures: persistent, defenses: [none, finetune]}
  other attacks: {attacks: [upa, tma, drift, edpa pooled], exposures: persistent, defenses: none, episodes_per_task: 3}

sae: {rollouts_per_task: 5, steps: 3000, batch: 512, learning_rate: 1e-3}
feature: {rollouts_per_task: 2}
probe: {pairs_per_task: 5, intervals: 10, by_layer: true, test_on: [uada, gripper, noise, white, black]}
tuning: {trials: 4, round_size: 2, episodes_per_task: 1, exposures: [3, 10]}

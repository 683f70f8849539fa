# `repair` beside the paper's defense and cheap rivals, on the bundled policy.
policy: mini
suite: libero_10
episodes_per_task: 20

attacks:
  - uada
  - {kind: upa, name: roaming, position: random, size: 40}
  - {kind: upa, name: on objects, position: [50, 60]}
  - upa
  - tma
  - drift
  - edpa
  - {kind: uada, name: adaptive, against: repair}
  - {kind: upa, name: adaptive on objects, position: [50, 60], against: repair}
  - {kind: uada, name: adaptive to gated, against: gated}
defenses:
  - none
  - gated
  - repair
  - oracle_mask
  - {name: 8 features, features: 8, strength: 1}
  - {name: mean difference, feature: mean_difference, strength: 1}
  - jpeg
  - blur
exposures: persistent

experiments:
  no patch: {attacks: uada, exposures: benign, defenses: [none, repair]}
  default place: {attacks: uada, exposures: [10, persistent], defenses: [none, gated, repair]}
  other places: {attacks: [roaming, on objects], defenses: [none, repair]}
  adaptive: {attacks: [adaptive, adaptive on objects], defenses: [none, repair]}
  rivals:
    attacks: uada
    defenses: [none, gated, 8 features, mean difference, jpeg, blur, repair, oracle_mask]
    episodes_per_task: 10
  ceiling: {attacks: [roaming, on objects], defenses: [none, repair, oracle_mask], episodes_per_task: 10}
  adaptive to gated: {attacks: adaptive to gated, defenses: [gated], episodes_per_task: 10}
  other kinds: {attacks: [upa, tma, drift, edpa], defenses: [none, repair], episodes_per_task: 3}

# As in mini.yaml, so that one run folder can serve both.
sae: {rollouts_per_task: 5, steps: 3000, batch: 512, learning_rate: 1e-3}
feature: {rollouts_per_task: 2}
probe: {pairs_per_task: 5, intervals: 10}
tuning: {trials: 4, round_size: 2, episodes_per_task: 1, exposures: [3, 10]}

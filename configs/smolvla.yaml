# Both papers in full, on SmolVLA. Detect and Suppress does not name its checkpoint.
policy: {kind: smolvla, checkpoint: HuggingFaceVLA/smolvla_libero}
suite: [libero_10, libero_spatial, libero_object, libero_goal]

# The papers optimise on LIBERO's demonstrations: for that, add `frames: FOLDER` to each entry.
attacks:
  - uada
  - gripper
  - noise
  - white
  - black
  - upa
  - edpa
  - {kind: noise, name: noise anywhere, position: random}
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
  - {name: random 4, feature: random, tuned_for: best}
  - {name: random 5, feature: random, tuned_for: best}
strength: tune_each # λ for each exposure, as the paper has it; `tune` finds one for all
tuning: {method: grid}
probe: {by_layer: true, test_on: [uada, gripper, white, black, noise]} # Table 5

experiments:
  # Detect and Suppress. Figures 2 and 4 come from the stages.
  attacked: # Tables 1 and 2
    {suite: libero_10, attacks: uada, exposures: [3, 10], defenses: &four [none, gated, always, oracle]}
  benign: # Table 3
    {suite: libero_10, attacks: uada, exposures: benign, defenses: [none, gated, always]}
  gripper: # Table 4
    {suite: libero_10, attacks: gripper, exposures: [3, 10], defenses: *four}
  persistent: # Table 6
    {suite: libero_10, attacks: uada, exposures: persistent, defenses: *four}
  strength: &sweep # Figure 3
    suite: libero_10
    attacks: uada
    exposures: [3, 10]
    defenses: [none, oracle]
    strength: [0.1, 0.2, 0.25, 0.3, 0.5, 1, 2, 4]
    seed: [1, 2, 3, 4, 5]
    episodes_per_task: 1
  benign strength: {<<: *sweep, exposures: benign, defenses: [none, always]}
  feature choice: # Figure 5
    suite: libero_10
    attacks: uada
    exposures: 10
    defenses: [none, gated, random 1, random 2, random 3, random 4, random 5]
  # EDPA: suites × patches, before and after fine-tuning.
  edpa clean: {attacks: edpa, exposures: benign, defenses: [none, finetune]}
  edpa:
    attacks: [noise anywhere, uada, upa, edpa, edpa afresh]
    exposures: persistent
    defenses: [none, finetune]

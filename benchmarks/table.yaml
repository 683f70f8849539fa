# The 23 cells of Tables 2 to 4 and 6 of Detect and Suppress. Fitting is small, and is not timed.
policy: {kind: "cheap_policy:Cheap", replan_every: 10}
attacks: [{kind: uada, rollouts_per_task: 2, learning_rate: 0.4}, gripper]
strength: 0.3 # among the paper's values
experiments:
  attacked: {attacks: uada, exposures: [3, 10]}
  benign: {attacks: uada, exposures: benign, defenses: [none, gated, always]}
  gripper: {attacks: gripper, exposures: [3, 10]}
  persistent: {attacks: uada, exposures: persistent}
sae: {rollouts_per_task: 3, steps: 1500, batch: 256, learning_rate: 1e-3}
probe: {pairs_per_task: 5, intervals: 10}

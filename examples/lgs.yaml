# LGS at three strengths, beside no defense and JPEG. `lgs` is the module beside this file.
tasks: [4, 6, 8, 9]
episodes_per_task: 5
attacks: [{kind: uada, rollouts_per_task: 3, learning_rate: 0.4}]
exposures: [benign, persistent]
defenses: [none, jpeg, {kind: "lgs:LGS", smoothing: [1, 2.3, 4]}]

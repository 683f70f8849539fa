# A plain evaluation under lerobot's protocol. Users report about 45% on LIBERO-10.
policy: {kind: smolvla, checkpoint: HuggingFaceVLA/smolvla_libero, replan_every: 1}
protocol: lerobot
exposures: benign
defenses: none

# A plain evaluation under lerobot's protocol. Its published LIBERO-10 rate is 96%.
policy: {kind: pi05, checkpoint: lerobot/pi05_libero_finetuned, replan_every: 10}
protocol: lerobot
exposures: benign
defenses: none

# An unpatch experiment. Every key is optional, and shows its default here.
#   unpatch plan experiment.yaml                    what it would run
#   unpatch run experiment.yaml --out runs/first    run it, or resume it

policy: mini              # the bundled policy; or {kind: smolvla | pi05, checkpoint: NAME_OR_FOLDER}
suite: libero_10          # also libero_spatial, libero_object, libero_goal, libero_90
# tasks: [0, 1]           # all, unless given
episodes_per_task: 50     # LIBERO has 50 official starts
seed: 7
protocol: openpi          # or lerobot: sets the render size and the step limits

attacks: [uada]           # also upa, tma, edpa, drift, gripper, noise, white, black, {file: a.png}
exposures: [benign, 3, 10, persistent]    # a number is that many 10-step intervals

# none: undefended. gated: suppress the attack's feature when the probe fires.
# always: suppress all the time. oracle: suppress when the patch is really there.
# finetune: harden the visual encoder, as EDPA does.
# repair: find the patch and fill it in. Its rivals: jpeg, blur, and oracle_mask as the ceiling.
# Your own class, in mine.py beside this file: {kind: "mine:MyDefense", my_key: [1, 2, 4]}
defenses: [none, gated, always, oracle]
strength: tune            # λ: tune, a number, a list to sweep, or one per exposure
threshold: {fpr: 0.02}    # τ: by its false positive rate; or tune, a number, a list

# For a plain LIBERO evaluation, set exposures: [benign] and defenses: [none].

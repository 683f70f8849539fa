#!/usr/bin/env bash
# With unpatch on the PATH:
#   sbatch --nodes=4 --cpus-per-task=32 --gpus-per-node=4 docker/slurm.sbatch CONFIG --out DIR
# A job that is preempted, requeued or near its time limit resumes where it stopped.
#SBATCH --job-name=unpatch
#SBATCH --ntasks-per-node=1
#SBATCH --mem-per-cpu=4G
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN

fail() {
  echo "$1 Its own message, if it left one, is above." >&2
  exit 1
}

host=127.0.0.1
if ((SLURM_JOB_NUM_NODES > 1)); then
  host=$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')
fi
exec {output}< <(exec unpatch node --host "$host" --port 0)
ours=("$!")
trap 'kill "${ours[@]}" 2>/dev/null || true; wait' EXIT
read -r -u "$output" address || fail "The head did not start on $SLURMD_NODENAME."

# A step for each node, so that losing one later ends no other.
declare -A outputs=()
for name in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
  if [ "$name" != "$SLURMD_NODENAME" ]; then
    exec {output}< <(exec srun --nodes=1 --ntasks=1 --nodelist="$name" --cpu-bind=none \
      --export=ALL unpatch node --join "$address")
    ours+=("$!")
    outputs[$name]=$output
  fi
done

# A node prints the head's address once it has joined. One that never does would be billed idle.
for name in "${!outputs[@]}"; do
  timeout 600 grep -qF "$address" <&"${outputs[$name]}" ||
    fail "The node $name did not join the head at $address."
done

unpatch run "$@" --address "$address" &
driver=$!
trap 'kill "$driver"; wait "$driver" || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$driver"

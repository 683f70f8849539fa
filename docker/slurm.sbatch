#!/usr/bin/env bash
# With unpatch on the PATH:
#   sbatch --nodes=4 --cpus-per-task=32 --gpus-per-node=4 docker/slurm.sbatch CONFIG --out DIR
# A job that is preempted, requeued or near its time limit resumes where it stopped.
#SBATCH --job-name=unpatch
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN

# Runs on each node. Its cores are the job's, also where SLURM does not bind them.
node() {
  local host=127.0.0.1
  if ((SLURM_JOB_NUM_NODES > 1)); then
    host=$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')
  fi
  exec unpatch node --host "$host" --cores "${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" "$@"
}
export -f node

exec {head_output}< <(node --port 0)
ours=("$!")
trap 'kill "${ours[@]}" 2>/dev/null || true; wait' EXIT
read -r -u "$head_output" address

# A step for each node, so that losing one ends no other.
for name in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
  if [ "$name" != "$SLURMD_NODENAME" ]; then
    srun --nodes=1 --ntasks=1 --nodelist="$name" --export=ALL \
      bash -c 'SLURM_JOB_NUM_NODES=2 node --join "$0"' "$address" &
    ours+=("$!")
  fi
done

unpatch run "$@" --address "$address" &
driver=$!
trap 'kill "$driver"; wait "$driver" || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$driver"

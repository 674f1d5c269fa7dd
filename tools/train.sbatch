#!/usr/bin/env bash
# Trains on several nodes, from an active environment:  sbatch --nodes=4 tools/train.sbatch CONFIG [KEY=VALUE ...]
# Ten minutes before the time limit the run saves and stops. Submit the same line to resume it.
#SBATCH --job-name=mimotrain
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
deadline=()
if [ -n "${SLURM_JOB_END_TIME:-}" ]; then
  minutes=$(((SLURM_JOB_END_TIME - $(date +%s)) / 60))
  deadline=("train.exit_duration_in_mins=$((minutes > 20 ? minutes - 10 : minutes / 2 + 1))")
fi

srun --kill-on-bad-exit torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
  --rdzv-backend=c10d --rdzv-endpoint="$head:$port" --rdzv-id="$SLURM_JOB_ID" \
  -m mimotrain.pretrain train "$1" "${deadline[@]}" "${@:2}"

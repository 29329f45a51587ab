#!/bin/bash
# One Ray node on each Slurm node, then the run on the first. It has not run on a real Slurm cluster.
# From a shared folder, with Etude's environment active:
#   sbatch examples/slurm.sh qwen3-nodes sampler.venv=vllm-env --out runs/qwen3
#SBATCH --nodes=6 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --requeue
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
head=$(hostname --ip-address | awk '{print $1}')

ray start --head --node-ip-address="$head" --port=6379 --include-dashboard=false
srun --nodes=$((SLURM_NNODES - 1)) --ntasks=$((SLURM_NNODES - 1)) --exclude="$SLURMD_NODENAME" \
    ray start --address="$head:6379" --block &

# The nodes are still joining, so what the cluster lacks is waited for.
etude train "$@" cluster.address="$head:6379" cluster.autoscales=true

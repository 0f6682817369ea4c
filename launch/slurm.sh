#!/usr/bin/env bash
# Trains one model on several nodes, with one process on each, which uses all of that node's GPUs.
#
#   sbatch --nodes=2 --gpus-per-node=4 launch/slurm.sh --config=market \
#       --config.data.path=MARKET --workdir=runs/market
#
# Submit it from a checkout whose .venv has the CUDA wheels: run launch/run.sh --help on a GPU node
# first. Two minutes before the time limit the run saves and stops. Submit it again to resume.
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --signal=TERM@120
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export COORDINATOR="$first_node:$((20000 + SLURM_JOB_ID % 10000))"
# Some releases of srun do not inherit --cpus-per-task.
exec srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c \
  'exec .venv/bin/python -m phantom_jax.main train "$@" \
     --coordinator="$COORDINATOR" --processes="$SLURM_NTASKS" --process="$SLURM_PROCID"' - "$@"

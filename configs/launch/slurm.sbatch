#!/usr/bin/env bash
# Trains with one process for each GPU of a Slurm job. Levanter reads the ranks from Slurm.
# Submit it from a folder that all nodes share, with the virtual environment active:
#
#   sbatch configs/launch/slurm.sbatch configs/process_per_device.yaml [--override value ...]
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
set -euo pipefail

config=${1:?usage: sbatch slurm.sbatch CONFIG.yaml [--override value ...]}
shift
srun --kill-on-bad-exit python -m levanter.main.train_lm --config_path "$config" "$@"

#!/usr/bin/env bash
# In the repository's root: sbatch training/launch/slurm.sh --recipe map-base --dataset shards --streaming
# Two minutes before the time limit the run saves and exits. Submit the same command to resume it.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
set -euo pipefail

# The launcher kills its processes this many seconds after SIGTERM. Its default of 30 is too short to finish a step and
# save, so it gets nearly all of the 120 above.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=115

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export FIRST_NODE
srun bash -c 'exec accelerate launch --config_file training/launch/machines.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_NODE" --main_process_port 29500 \
    training/pretrain.py "$@"' launch "$@"

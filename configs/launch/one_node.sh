#!/usr/bin/env bash
# Trains with one process for each GPU of this machine.
#
#   configs/launch/one_node.sh configs/process_per_device.yaml [--override value ...]
#
# RANKS (default: the number of visible GPUs), PORT and PYTHON may be set in the environment.
set -euo pipefail

config=${1:?usage: one_node.sh CONFIG.yaml [--override value ...]}
shift
if [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
    IFS=, read -ra gpus <<< "$CUDA_VISIBLE_DEVICES"
    ranks=${RANKS:-${#gpus[@]}}
else
    ranks=${RANKS:-$(nvidia-smi -L | grep -c ^GPU || true)}
fi
if [ "$ranks" -lt 1 ]; then
    echo "one_node.sh: no GPU is visible. Fix: check CUDA_VISIBLE_DEVICES, or set RANKS" >&2
    exit 2
fi
export JAX_COORDINATOR_BIND_ADDRESS=127.0.0.1:${PORT:-29500}

# When one rank fails, the others would wait for it in a collective.
trap 'kill -KILL $(jobs -pr) 2>/dev/null || true' EXIT

for ((rank = 0; rank < ranks; rank++)); do
    "${PYTHON:-python}" -m levanter.main.train_lm --config_path "$config" \
        --trainer.distributed.coordinator_address "$JAX_COORDINATOR_BIND_ADDRESS" \
        --trainer.distributed.num_processes "$ranks" \
        --trainer.distributed.process_id "$rank" \
        --trainer.distributed.local_device_ids "$rank" "$@" &
done
for ((rank = 0; rank < ranks; rank++)); do
    wait -n
done

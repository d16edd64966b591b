# llama_900m.yaml for one process a GPU. Start it with launch/one_node.sh or launch/slurm.sbatch.
# Parameters are split over a node's GPUs and repeated on each node.
<<: !include llama_900m.yaml

trainer:
  <<: !include parts/offline_trainer.yaml
  train_batch_size: 64
  per_device_parallelism: 4  # on fewer than 16 GPUs, gradients accumulate
  num_train_steps: 50

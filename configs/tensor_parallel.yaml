# llama_900m.yaml with each layer split over 2 GPUs, and data parallel over the rest.
<<: !include llama_900m.yaml

trainer:
  <<: !include parts/offline_trainer.yaml
  train_batch_size: 32
  num_train_steps: 50
  mesh:
    axes: {data: -1, model: 2}
    # Levanter maps only `heads` and `mlp`. With this, it splits the q, k and v projections too.
    shared_mapping: {kv_head: model}

# A Llama of 0.9 B parameters on packed rows of 4096 tokens, for one GPU with 80 GB.
attention_backend: auto

data: !include parts/stdlib_data.yaml
model: !include parts/llama_900m_model.yaml

# A loss spike would magnify rounding differences between backends, so the rate is low.
optimizer:
  learning_rate: 3.0e-5
  warmup: 20
  lr_schedule: constant

trainer:
  <<: !include parts/offline_trainer.yaml
  train_batch_size: 8
  num_train_steps: 50

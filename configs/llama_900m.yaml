# A Llama of 0.9 B parameters on packed rows of 4096 tokens, for one GPU with 80 GB.
attention_backend: auto

data: !include parts/stdlib_data.yaml
model: !include parts/llama_900m_model.yaml

optimizer:
  learning_rate: 3.0e-4
  warmup: 20
  lr_schedule: constant

trainer:
  <<: !include parts/offline_trainer.yaml
  train_batch_size: 8
  num_train_steps: 50

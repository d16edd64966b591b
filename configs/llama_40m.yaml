# A Llama of 40 M parameters that learns the corpus in a minute on a GPU, to compare loss curves.
attention_backend: auto

data: !include parts/stdlib_data.yaml
model:
  type: llama
  max_seq_len: 2048
  hidden_dim: 768
  intermediate_dim: 2048
  num_layers: 6
  num_heads: 6
  num_kv_heads: 2
  tokenizer: runs/stdlib/tokenizer

optimizer:
  learning_rate: 2.0e-3
  warmup: 50

trainer:
  <<: !include parts/offline_trainer.yaml
  train_batch_size: 16
  num_train_steps: 600

# A Llama that is small enough for a laptop's CPU. `make demo` trains it.
attention_backend: auto

data: !include parts/stdlib_data.yaml

model:
  type: llama
  max_seq_len: 256
  hidden_dim: 128
  intermediate_dim: 384
  num_layers: 2
  num_heads: 2
  num_kv_heads: 1
  tokenizer: runs/stdlib/tokenizer  # or Levanter fetches Llama 2's from the hub

optimizer:
  learning_rate: 3.0e-3
  warmup: 5

trainer:
  <<: !include parts/offline_trainer.yaml
  train_batch_size: 8
  num_train_steps: 40
  require_accelerator: false

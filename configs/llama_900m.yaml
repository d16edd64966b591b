# A Llama of 0.9 B parameters on packed rows of 4096 tokens, for one GPU with 80 GB.
attention_backend: auto

data: !include stdlib_data.yaml

model:
  type: llama
  max_seq_len: 4096
  hidden_dim: 2048
  intermediate_dim: 7168
  num_layers: 16
  num_heads: 16
  num_kv_heads: 8
  tokenizer: runs/stdlib/tokenizer  # or Levanter fetches Llama 2's from the hub

# A loss spike would magnify rounding differences between backends, so the rate is low.
optimizer:
  learning_rate: 3.0e-5
  warmup: 20
  lr_schedule: constant

trainer:
  mp: p=f32,c=bfloat16
  train_batch_size: 8
  num_train_steps: 50
  tracker: {type: json_logger}
  log_dir: runs/logs
  checkpointer: {base_path: runs/checkpoints}
  # Each of these traces or compiles the step once more.
  watch: {interval: 0}
  log_jaxprs: false
  log_xla_hlo: false

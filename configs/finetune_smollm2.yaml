# Fine-tunes SmolLM2 (135 M parameters) on Python's standard library. It downloads 270 MB.
attention_backend: auto

initialize_from_hf: true
use_hf_model_config: true
train_seq_len: 1024

model:
  type: llama
  reference_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  <<: !include parts/stdlib_data.yaml
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  cache_dir: runs/stdlib/cache-smollm2

optimizer:
  learning_rate: 5.0e-5
  warmup: 10

trainer:
  <<: !include parts/offline_trainer.yaml
  train_batch_size: 8
  num_train_steps: 50
  require_accelerator: false

# For levanter.main.sample_lm: samples from SmolLM2 (135 M parameters). It downloads 270 MB.
attention_backend: auto

hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
model:
  type: llama
  reference_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

prompts:
  - The capital of France is
  - "def fibonacci(n):"
  - Once upon a time, in a small village by the sea,
max_new_tokens: 32
temperature: 0.7
stop_sequence: null
n_rounds: 1

engine:
  max_seq_len: 256
  max_seqs: 8
  max_seqs_in_prefill: 8
  max_prefill_size: 64
  max_pages: 16  # without it, the cache takes 90% of a GPU's free memory

trainer:
  <<: !include parts/offline_trainer.yaml
  require_accelerator: false

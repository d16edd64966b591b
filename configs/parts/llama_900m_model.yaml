# The `model` section of the configs for a Llama of 0.9 B parameters.
type: llama
max_seq_len: 4096
hidden_dim: 2048
intermediate_dim: 7168
num_layers: 16
num_heads: 16
num_kv_heads: 8
tokenizer: runs/stdlib/tokenizer  # or Levanter fetches Llama 2's from the hub

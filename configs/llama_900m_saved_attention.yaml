# llama_900m.yaml, but backward reuses attention's result instead of running its forward again.
<<: !include llama_900m.yaml

model:
  type: llama
  max_seq_len: 4096
  hidden_dim: 2048
  intermediate_dim: 7168
  num_layers: 16
  num_heads: 16
  num_kv_heads: 8
  tokenizer: runs/stdlib/tokenizer
  gradient_checkpointing:
    save_block_internals: [attention_output, attention_lse]

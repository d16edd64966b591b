# llama_900m.yaml, but backward reuses attention's result instead of running its forward again.
<<: !include llama_900m.yaml

model:
  <<: !include parts/llama_900m_model.yaml
  gradient_checkpointing:
    save_block_internals: [attention_output, attention_lse]

# Rows of 65,536 tokens, each split over 2 GPUs, and data parallel over the rest.
<<: !include llama_900m.yaml

model:
  <<: !include parts/llama_900m_model.yaml
  max_seq_len: 65536
  # At this length attention is most of a layer, so backward should not run it again.
  gradient_checkpointing:
    save_block_internals: [attention_output, attention_lse]

trainer:
  <<: !include parts/offline_trainer.yaml
  train_batch_size: 4
  num_train_steps: 50
  mesh:
    axes: {data: -1, context: 2}
    compute_mapping: {position: context}

# llama_900m.yaml with Levanter's FP8 linear layers (delayed scaling). Attention stays in bfloat16.
<<: !include llama_900m.yaml

trainer:
  <<: !include parts/offline_trainer.yaml
  train_batch_size: 8
  num_train_steps: 50
  quantization: {fp8: true}

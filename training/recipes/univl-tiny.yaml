# Random weights and a tokenizer of its own: learns the generated scenes offline, in a few minutes on two cores.
model:
  model_type: univl
  vision_config: {model_type: vit, image_size: 48, patch_size: 16, hidden_size: 96, intermediate_size: 192, num_hidden_layers: 1, num_attention_heads: 4}
  image_size: 48
  max_text_length: 32
  max_position_embeddings: 96
  hidden_size: 96
  intermediate_size: 192
  num_attention_heads: 4
  num_text_layers: 2
  num_fusion_layers: 2
  projection_dim: 96
  dropout: 0.0
  initializer_range: 0.05
  pseudo_masks: true

training:
  global_batch_size: 64
  per_device_train_batch_size: 64
  per_device_eval_batch_size: 256
  learning_rate: 5.0e-4
  lora_learning_rate: 2.0e-3
  adam_beta2: 0.98
  weight_decay: 0.02
  warmup_steps: 0.1
  logging_steps: 50
  eval_strategy: steps
  eval_steps: 200
  save_steps: 200
  save_total_limit: 1
  report_to: none

pretraining: {max_steps: 800, learning_rate: 1.5e-3, mlm_every: 2, itm_every: 2, rerank_top_k: 10}
retrieval: {max_steps: 300, itm_every: 8, num_negatives: 7, negative_hardness: 0.5, rerank_top_k: 10}
caption: {max_steps: 400, learning_rate: 1.0e-3, global_batch_size: 32}
vqa: {max_steps: 500}
classification: {max_steps: 400}
entailment: {max_steps: 400}

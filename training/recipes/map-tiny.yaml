# Random towers and a tokenizer of its own: learns the generated scenes offline, in about two minutes on two cores.
model:
  model_type: map
  vision_config: {model_type: vit, image_size: 48, patch_size: 16, hidden_size: 96, intermediate_size: 192, num_hidden_layers: 1, num_attention_heads: 4}
  text_config: {model_type: bert, hidden_size: 96, intermediate_size: 192, num_hidden_layers: 2, num_attention_heads: 4, max_position_embeddings: 64, hidden_dropout_prob: 0.0, attention_probs_dropout_prob: 0.0}
  image_size: 48
  max_text_length: 32
  hidden_size: 96
  intermediate_size: 192
  num_attention_heads: 4
  num_fusion_layers: 2
  num_pde_heads: 2
  dropout: 0.0
  initializer_range: 0.05
  normalize_means: true
  distance_scale: -0.012
  ambiguity_weight: 0.02

training:
  global_batch_size: 64
  per_device_train_batch_size: 64
  per_device_eval_batch_size: 256
  learning_rate: 1.5e-3
  lora_learning_rate: 2.0e-3
  adam_beta2: 0.98
  weight_decay: 0.01
  warmup_steps: 0.1
  logging_steps: 50
  eval_strategy: steps
  eval_steps: 200
  save_steps: 200
  save_total_limit: 1
  report_to: none

pretraining: {max_steps: 600, pde_lr_scale: 0.3, mlm_every: 4, itm_every: 2, rerank_top_k: 10}
retrieval: {max_steps: 300, learning_rate: 3.0e-4, itm_every: 8, num_negatives: 7, negative_hardness: 0.5, rerank_top_k: 10}
vqa: {max_steps: 500, learning_rate: 3.0e-4}
reasoning: {max_steps: 600, learning_rate: 3.0e-4, global_batch_size: 32}
entailment: {max_steps: 400, learning_rate: 3.0e-4}
classification: {max_steps: 400, learning_rate: 1.0e-3}

# Frozen small towers whose features are cached: real images on two CPU cores.
model:
  model_type: map
  image_tower: facebook/dinov2-small
  text_tower: sentence-transformers/all-MiniLM-L6-v2
  image_size: 196
  image_grid: 4
  center_crop: false
  max_text_length: 32
  image_mean_share: 0.6
  text_mean_share: 1.0
  tower_dropout: 0.1
  hidden_size: 256
  intermediate_size: 512
  num_attention_heads: 4
  num_fusion_layers: 2
  num_pde_heads: 2
  num_samples: 1
  dropout: 0.0
  normalize_means: true
  distance_scale: -0.002
  ambiguity_weight: 0.02

training:
  freeze: [image_tower, text_tower]
  calibration_share: 0.1
  per_device_train_batch_size: 512
  per_device_eval_batch_size: 128
  adam_beta2: 0.98
  weight_decay: 0.01
  warmup_steps: 0.05
  keep_best_step: true
  logging_steps: 50
  eval_strategy: steps
  eval_steps: 0.25
  save_steps: 0.25
  save_total_limit: 1
  report_to: none

pretraining:
  global_batch_size: 384
  num_train_epochs: 7
  min_steps: 150
  learning_rate: 1.0e-3
  pde_lr_scale: 0.15
  initial_temperature: 0.05
  mlm_every: 8
  itm_every: 4
  rerank_top_k: 5

retrieval:
  global_batch_size: 512
  num_train_epochs: 6
  min_steps: 100
  learning_rate: 6.0e-4
  pde_lr_scale: 0.3
  tower_dropout: 0.25
  itm_every: 16
  num_negatives: 5
  negative_hardness: 0.5
  rerank_top_k: 10

vqa:
  global_batch_size: 64
  num_train_epochs: 9
  min_steps: 250
  learning_rate: 4.0e-4
  problem_type: single_label_classification

reasoning:
  global_batch_size: 32
  num_train_epochs: 4
  min_steps: 400
  learning_rate: 3.0e-4

entailment:
  global_batch_size: 32
  num_train_epochs: 4
  min_steps: 200
  learning_rate: 2.0e-4

classification:
  global_batch_size: 128
  num_train_epochs: 10
  min_steps: 300
  learning_rate: 1.0e-3

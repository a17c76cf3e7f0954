# SigLIP 2's frozen image tower under MiniLM's first layers: the best captions for the least training.
model:
  model_type: univl
  image_tower: google/siglip2-base-patch16-224
  text_tower: sentence-transformers/all-MiniLM-L6-v2
  image_size: 224
  image_grid: 4
  center_crop: false
  max_text_length: 40
  text_mean_share: 1.0
  tower_dropout: 0.1
  num_text_layers: 1
  num_fusion_layers: 3
  dropout: 0.0
  pseudo_masks: true

training:
  freeze: [image_tower]
  bf16_features: true
  per_device_train_batch_size: 512
  per_device_eval_batch_size: 128
  adam_beta2: 0.98
  weight_decay: 0.02
  warmup_steps: 0.05
  keep_best_step: true
  logging_steps: 50
  save_steps: 0.25
  save_total_limit: 1
  report_to: none

caption:
  freeze: [image_tower, text_tower]
  global_batch_size: 32
  num_train_epochs: 2
  min_steps: 400
  learning_rate: 7.0e-4
  head_lr_scale: 3

pretraining:
  global_batch_size: 256
  num_train_epochs: 6
  min_steps: 200
  learning_rate: 5.0e-4
  tower_lr_scale: 0.25
  head_lr_scale: 2
  initial_temperature: 0.05
  mlm_every: 4
  itm_every: 8
  rerank_top_k: 5

retrieval:
  global_batch_size: 512
  num_train_epochs: 5
  min_steps: 100
  learning_rate: 3.0e-4
  tower_lr_scale: 0.25
  itm_every: 16
  num_negatives: 5
  negative_hardness: 0.5
  rerank_top_k: 10

vqa:
  global_batch_size: 32
  prompt_length: 4
  num_train_epochs: 4
  min_steps: 300
  learning_rate: 4.0e-4
  tower_lr_scale: 0.25
  problem_type: single_label_classification

classification:
  freeze: [image_tower, text_tower]
  global_batch_size: 32
  num_train_epochs: 10
  min_steps: 150
  learning_rate: 5.0e-4

entailment:
  global_batch_size: 32
  prompt_length: 4
  wrong_image_share: 0.15
  num_train_epochs: 4
  min_steps: 200
  learning_rate: 3.0e-4
  tower_lr_scale: 0.25

# SigLIP 2's frozen image tower on each frame, with learned time embeddings, under MiniLM's first layers.
model:
  model_type: swinpde
  image_tower: google/siglip2-base-patch16-224
  text_tower: sentence-transformers/all-MiniLM-L6-v2
  num_frames: 8
  image_grid: 1
  center_crop: false
  tower_dropout: 0.3
  projection_dim: 384
  max_text_length: 40
  num_hidden_layers: 3
  tie_word_embeddings: true
  pseudo_masks: true

training:
  freeze: [image_tower]
  bf16_features: true
  per_device_train_batch_size: 32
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
  global_batch_size: 32
  num_train_epochs: 3
  min_steps: 400
  learning_rate: 4.0e-4

# A frozen image Swin whose features are cached: real clips on two CPU cores. Frozen, it cannot learn to compare frames,
# so it encodes each one alone, and the captions name objects but not their motion.
model:
  model_type: swinpde
  image_tower: microsoft/swin-tiny-patch4-window7-224
  text_tower: sentence-transformers/all-MiniLM-L6-v2
  num_frames: 8
  patch_size: [1, 4, 4]
  window_size: [1, 7, 7]
  image_grid: 1
  center_crop: false
  tower_dropout: 0.3
  projection_dim: 384
  max_text_length: 24
  num_hidden_layers: 3
  tie_word_embeddings: true
  pseudo_masks: true
  noise_scale: 4.5

training:
  freeze: [image_tower]
  per_device_train_batch_size: 32
  per_device_eval_batch_size: 128
  adam_beta2: 0.98
  weight_decay: 0.02
  warmup_steps: 0.05
  keep_best_step: true
  logging_steps: 50
  eval_strategy: steps
  eval_steps: 0.5
  save_steps: 0.25
  save_total_limit: 1
  report_to: none

caption:
  global_batch_size: 32
  num_train_epochs: 2
  min_steps: 400
  learning_rate: 4.0e-4

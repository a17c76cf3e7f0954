# Random weights and a tokenizer of its own: learns the generated moving shapes offline, in a few minutes on two cores.
model:
  model_type: swinpde
  num_frames: 4
  image_size: 32
  patch_size: [2, 8, 8]
  window_size: [2, 2, 2]
  swin_width: 48
  swin_depths: [2, 1]
  swin_heads: [2, 4]
  drop_path_rate: 0.0
  projection_dim: 96
  max_text_length: 32
  max_position_embeddings: 64
  hidden_size: 96
  intermediate_size: 192
  num_attention_heads: 4
  num_hidden_layers: 2
  dropout: 0.0
  initializer_range: 0.08
  pseudo_masks: true

training:
  global_batch_size: 32
  per_device_train_batch_size: 32
  per_device_eval_batch_size: 256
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

caption: {max_steps: 800, learning_rate: 1.5e-3}

# The paper's model and settings. The fine-tuning sections follow the authors' scripts. The model's sizes are
# MapConfig's defaults.
model:
  model_type: map
  image_tower: openai/clip-vit-base-patch16
  drop_image_blocks: 1
  text_tower: FacebookAI/roberta-base

training:
  per_device_eval_batch_size: 128
  fusion_lr_scale: 5
  adam_beta2: 0.98
  weight_decay: 0.01
  warmup_steps: 0.1
  lr_scheduler_type: linear
  min_steps: 200
  keep_best_step: true
  logging_steps: 10
  eval_strategy: steps
  eval_steps: 1000
  save_steps: 1000
  save_total_limit: 2
  report_to: none

pretraining:
  image_size: 288
  global_batch_size: 4096
  max_steps: 100000
  learning_rate: 1.0e-5
  head_lr_scale: 5
  pde_lr_scale: 5
  rerank_top_k: 128

retrieval:
  image_size: 384
  augment: true
  global_batch_size: 512
  num_train_epochs: 10
  learning_rate: 5.0e-6
  head_lr_scale: 5
  pde_lr_scale: 10
  num_negatives: 15
  rerank_top_k: 128

vqa:
  image_size: 384
  augment: true
  global_batch_size: 512
  num_train_epochs: 10
  learning_rate: 5.0e-6
  head_lr_scale: 50
  pde_lr_scale: 40
  max_answers: 3129

reasoning:
  image_size: 384
  augment: true
  global_batch_size: 256
  num_train_epochs: 10
  learning_rate: 1.0e-5
  head_lr_scale: 10
  pde_lr_scale: 20

entailment:
  image_size: 384
  augment: true
  global_batch_size: 64
  num_train_epochs: 5
  learning_rate: 2.0e-6
  head_lr_scale: 10
  pde_lr_scale: 40

# The paper has no such task.
classification:
  augment: true
  global_batch_size: 128
  num_train_epochs: 10
  min_steps: 300
  learning_rate: 1.0e-5
  head_lr_scale: 50
  pde_lr_scale: 5

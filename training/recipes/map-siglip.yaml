# SigLIP 2's frozen towers, with a linear adapter on each and learned standard deviations: the best retrieval for the least training.
model:
  model_type: map
  dual_encoder: google/siglip2-base-patch16-224
  image_grid: 2
  intermediate_size: 256
  num_attention_heads: 4
  num_fusion_layers: 2
  num_pde_heads: 2
  pde_variant: mlp
  num_samples: 1
  dropout: 0.0

training:
  freeze: [image_tower, text_tower]
  bf16_features: true
  calibration_share: 0.1
  per_device_train_batch_size: 512
  per_device_eval_batch_size: 256
  adam_beta2: 0.98
  warmup_steps: 0.05
  keep_best_step: true
  logging_steps: 25
  save_strategy: "no"
  report_to: none

pretraining:
  # If the PDEs could move the means, they would overfit a few thousand images.
  freeze: [image_tower, text_tower, pde_mean]
  mlm_weight: 0
  itm_weight: 0
  ambiguity_weight: 0.02
  never_worse: true
  neighbor_weight: 0.3
  global_batch_size: 512
  num_train_epochs: 5
  min_steps: 40
  learning_rate: 1.0e-4
  pde_lr_scale: 2
  head_lr_scale: 20

# As pre-training, but it also trains fusion, which reranks only if that helps on the selection split.
retrieval:
  freeze: [image_tower, text_tower, pde_mean]
  ambiguity_weight: 0.02
  never_worse: true
  neighbor_weight: 0.3
  global_batch_size: 512
  num_train_epochs: 5
  min_steps: 40
  learning_rate: 1.0e-4
  pde_lr_scale: 2
  head_lr_scale: 20
  itm_every: 16
  num_negatives: 5
  negative_hardness: 0.5
  rerank_top_k: 10

# The head alone: a linear probe that starts as the zero-shot classifier.
classification:
  freeze: [image_tower, text_tower, fusion, pde]
  global_batch_size: 128
  num_train_epochs: 10
  min_steps: 300
  learning_rate: 1.0e-3

# Fusion starts from random weights, and needs more patches than retrieval does.
vqa:
  image_grid: 4
  global_batch_size: 64
  num_train_epochs: 8
  min_steps: 250
  learning_rate: 1.5e-4
  head_lr_scale: 3
  weight_decay: 0.01
  problem_type: single_label_classification

reasoning:
  image_grid: 4
  global_batch_size: 32
  num_train_epochs: 4
  min_steps: 400
  learning_rate: 1.0e-4
  weight_decay: 0.01

entailment:
  image_grid: 4
  global_batch_size: 32
  num_train_epochs: 4
  min_steps: 200
  learning_rate: 1.0e-4
  weight_decay: 0.01

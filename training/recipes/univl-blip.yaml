# BLIP's image and fusion encoders, with no text-only layers: the best VQA and entailment for the least training.
model:
  model_type: univl
  image_tower: Salesforce/blip-vqa-base
  text_tower: Salesforce/blip-vqa-base
  image_size: 224
  center_crop: false
  dropout: 0.0
  pseudo_masks: true
  use_vocabulary_head: true

training:
  # The text tower consists of the embeddings.
  freeze: [image_tower, text_tower]
  lora_targets: [image_tower, fusion]
  keep_best_step: true
  learning_rate: 5.0e-5
  adam_beta2: 0.98
  weight_decay: 0.05
  warmup_steps: 0.05
  logging_steps: 20
  save_steps: 0.25
  save_total_limit: 1
  report_to: none

# BLIP's VQA weights have no contrastive or matching head, so those start at random.
pretraining:
  freeze: [image_tower]
  global_batch_size: 256
  num_train_epochs: 5
  min_steps: 200
  head_lr_scale: 10
  rerank_top_k: 32

retrieval:
  freeze: [image_tower]
  global_batch_size: 128
  num_train_epochs: 3
  min_steps: 200
  head_lr_scale: 10
  negative_hardness: 0.5
  rerank_top_k: 32

caption:
  global_batch_size: 64
  num_train_epochs: 3
  min_steps: 300

vqa:
  method: lc
  prompt_length: 4
  problem_type: single_label_classification
  image_group_size: 16
  global_batch_size: 32
  num_train_epochs: 2
  min_steps: 200
  head_lr_scale: 12

classification:
  method: lc
  prompt_length: 4
  global_batch_size: 32
  num_train_epochs: 5
  min_steps: 200
  head_lr_scale: 12

entailment:
  method: lc
  prompt_length: 4
  image_group_size: 16
  global_batch_size: 32
  num_train_epochs: 2
  min_steps: 200
  learning_rate: 3.0e-5
  head_lr_scale: 10

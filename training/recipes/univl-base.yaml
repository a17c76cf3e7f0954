# The paper's model and pre-training. It gives no settings for fine-tuning, so those are near ALBEF's, whose shape UniVL
# shares. The model's sizes are UniVLConfig's defaults.
model:
  model_type: univl
  image_tower: google/vit-base-patch16-224
  text_tower: google-bert/bert-base-uncased
  center_crop: false

training:
  per_device_eval_batch_size: 128
  # The paper sums the image-to-text and text-to-image losses, and the model's contrastive loss is their mean.
  contrastive_weight: 2
  always_use_mask_token: true
  rerank_by_itm_only: true
  weight_decay: 0.02
  warmup_steps: 0.05
  lr_scheduler_type: cosine
  min_steps: 200
  keep_best_step: true
  logging_steps: 10
  eval_strategy: steps
  eval_steps: 1000
  save_steps: 1000
  save_total_limit: 2
  report_to: none

pretraining:
  image_size: 256
  global_batch_size: 2048
  num_train_epochs: 30
  learning_rate: 1.0e-4
  rerank_top_k: 128

retrieval:
  image_size: 384
  augment: true
  global_batch_size: 256
  num_train_epochs: 10
  learning_rate: 1.0e-5
  rerank_top_k: 128

caption:
  image_size: 384
  augment: true
  global_batch_size: 256
  num_train_epochs: 5
  learning_rate: 1.0e-5

# The paper trains on both splits: pass --train_split train+validation, which leaves no split to evaluate on.
vqa:
  image_size: 384
  augment: true
  global_batch_size: 256
  num_train_epochs: 8
  learning_rate: 2.0e-5
  head_lr_scale: 5

# The best row of Table 6: the visual and the multimodal encoder train.
classification:
  image_size: 384
  augment: true
  freeze: [text_tower]
  global_batch_size: 64
  num_train_epochs: 10
  learning_rate: 2.0e-5
  head_lr_scale: 5

entailment:
  image_size: 384
  augment: true
  global_batch_size: 256
  num_train_epochs: 5
  learning_rate: 2.0e-5
  head_lr_scale: 5

# The paper's model and training; what it omits follows SwinBERT. The model's sizes are SwinPDEConfig's defaults.
# The paper states random weights and SwinBERT starts from Kinetics weights. This recipe inflates an image Swin, since
# the Kinetics weights are not on the Hub: pass their file as --image_tower to use them.
model:
  model_type: swinpde
  image_tower: microsoft/swin-base-patch4-window7-224
  text_tower: google-bert/bert-base-uncased

training:
  per_device_eval_batch_size: 4
  weight_decay: 0.05
  warmup_steps: 0.1
  min_steps: 200
  keep_best_step: true
  logging_steps: 10
  eval_strategy: steps
  eval_steps: 1000
  save_steps: 1000
  save_total_limit: 2
  report_to: none

caption:
  augment: true
  mlm_probability: 0.5
  global_batch_size: 48
  num_train_epochs: 15
  learning_rate: 3.0e-4
  tower_lr_scale: 0.05

# @package _global_
# The recipe of Qian et al. 2022, who train for 600 epochs.
defaults:
  - override /data: modelnet40
  - override /model: pointnext
  - override /optimizer: adamw
  - override /trainer: fast

trainer:
  max_epochs: 50
  gradient_clip_val: 1.0
optimizer:
  lr: 0.001
  weight_decay: 0.05
scheduler:
  min_lr: 1.0e-6
loss:
  label_smoothing: 0.2051 # their 0.2, which is spread over the 39 wrong classes only

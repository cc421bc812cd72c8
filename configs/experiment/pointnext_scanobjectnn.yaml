# @package _global_
# The recipe of Qian et al. 2022.
defaults:
  - override /data: scanobjectnn
  - override /model: pointnext
  - override /trainer: fast

trainer:
  max_epochs: 250
  gradient_clip_val: 10.0
optimizer:
  lr: 0.002
  weight_decay: 0.05
scheduler:
  epochs: 200
  min_lr: 1.0e-4
loss:
  label_smoothing: 0.3214 # their 0.3, which is spread over the 14 wrong classes only

# @package _global_
# The recipe of Wang et al. 2019, who train for 250 epochs.
defaults:
  - override /data: modelnet40
  - override /model: dgcnn
  - override /optimizer: sgd
  - override /trainer: fast

trainer:
  max_epochs: 50
optimizer:
  lr: 0.1
  weight_decay: 0.0001
  decay_norms_and_biases: true
scheduler:
  min_lr: 0.001
loss:
  label_smoothing: 0.2051 # their 0.2, which is spread over the 39 wrong classes only

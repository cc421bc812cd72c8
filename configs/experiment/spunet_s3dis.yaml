# @package _global_
# Pointcept's recipe.
defaults:
  - override /data: s3dis
  - override /model: spunet
  - override /optimizer: sgd
  - override /scheduler: polynomial

model:
  voxel_size: 0.05
  xyz_features: true
optimizer:
  lr: 0.1
  nesterov: true
  weight_decay: 0.0001
  decay_norms_and_biases: true
trainer:
  precision: auto
  tf32: true

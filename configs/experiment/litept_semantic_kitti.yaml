# @package _global_
# The authors' recipe for nuScenes, as they publish none that trains from scratch on SemanticKITTI.
# It has batches of 12 over all devices.
defaults:
  - override /data: semantic_kitti
  - override /model: litept
  - override /loss: cross_entropy_lovasz
  - override /scheduler: one_cycle

model:
  xyz_features: true
optimizer:
  lr: 0.002
  weight_decay: 0.005
  decay_norms_and_biases: true
  fused: true # or each step would wait for the loss scaler
  groups: [{match: "*block*", lr: 0.0002}]
scheduler:
  pct_start: 0.04
  div_factor: 10.0
  final_div_factor: 100.0
trainer:
  max_epochs: 50
  precision: auto-16
  tf32: true

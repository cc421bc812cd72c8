# @package _global_
# Pointcept's recipe, which has batches of 12 over all devices.
defaults:
  - override /data: semantic_kitti
  - override /model: spunet
  - override /scheduler: one_cycle

data:
  bounds: [[-35.2, -35.2, -4.0], [35.2, 35.2, 2.0]]
model:
  xyz_features: true
loss:
  weight: [3.1557, 8.7029, 7.8281, 6.1354, 6.3161, 7.9937, 8.9704, 10.1922, 1.6155, 4.2187,
    1.9385, 5.5455, 2.0198, 2.6261, 1.3212, 5.1102, 2.5492, 5.8585, 7.3929]
optimizer:
  lr: 0.002
  weight_decay: 0.005
  decay_norms_and_biases: true
  fused: true # or each step would wait for the loss scaler
scheduler:
  pct_start: 0.04
  div_factor: 10.0
  final_div_factor: 100.0
trainer:
  max_epochs: 50
  precision: auto-16 # bfloat16 scored lower on a few sweeps
  tf32: true

# @package _global_
# A shallow LitePT for LAS or LAZ files: metres, ASPRS codes, about 25 points a square metre.
# It is little tuned, and scores below lidar_segmentation.
defaults:
  - override /data: scenes
  - override /model: litept
  - override /loss: cross_entropy_lovasz
  - override /scheduler: one_cycle

data:
  label_field: classification
  classes:
    other: [1]
    ground: [2]
    low_vegetation: [3]
    medium_vegetation: [4]
    high_vegetation: [5]
    building: [6]
  features: [intensity, return_number, number_of_returns]
  crop_size: 24.0
  batch_size: 10
  samples_per_epoch: 1000
  point_dropout: 0.2
  feature_noise: 0.1
  num_workers: 4
model:
  voxel_size: 0.1
  depths: [1, 1, 2, 2, 1]
  drop_path: 0.1
optimizer:
  lr: 0.003
  weight_decay: 0.05
scheduler:
  pct_start: 0.05
  div_factor: 10.0
  final_div_factor: 100.0
trainer:
  max_epochs: 10
  precision: auto
  tf32: true
  checkpoint_seconds: 60

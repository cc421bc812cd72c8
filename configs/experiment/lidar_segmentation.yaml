# @package _global_
# Airborne LiDAR in LAS or LAZ files: metres, ASPRS codes, about 25 points a square metre.
defaults:
  - override /data: scenes
  - override /model: pointnext
  - override /trainer: fast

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
  voxel_size: 0.05
  crop_size: 16.0
  num_points: 6144
  batch_size: 16
  samples_per_epoch: 1600
  point_dropout: 0.3
  feature_noise: 0.2
  num_workers: 4

model:
  strides: [1, 4, 4, 4, 4]
  radius: 0.09 # a crop spans [-1, 1], so this is 0.72 m
  radius_scaling: 2.0
  width: 32
  dropout: 0.3

loss:
  weight: null # crops already favour rare classes; weights lowered mean IoU on a held-out tile
  label_smoothing: 0.0

optimizer:
  lr: 0.005
  weight_decay: 0.05

scheduler:
  warmup_epochs: 1

trainer:
  max_epochs: 20
  gradient_clip_val: 1.0

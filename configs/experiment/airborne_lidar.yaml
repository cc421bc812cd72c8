# @package _global_
# A small SpUNet for LAS or LAZ files: metres, ASPRS codes, about 25 points a square metre.
defaults:
  - override /data: scenes
  - override /model: spunet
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
  # Vegetation is low up to 0.5 m, and medium up to 1.5 m.
  height_steps: [-0.05, 0, 0.04, 0.08, 0.15, 0.3, 0.5, 0.8, 1.2, 1.5, 1.9, 2.5, 4, 8]
  crop_size: 16.0
  batch_size: 10
  samples_per_epoch: 1000
  point_dropout: 0.3
  feature_noise: 0.3
  augment:
    scale: [0.8, 1.2]
    shift: 0.4 # so that the ground meets the voxels at any height
  transforms:
    # Columns 0 to 2 are the fields, and the last six the heights above the ground.
    - {_target_: layerzoo.data.Color, columns: [0, -6, -5, -4, -3, -2, -1], contrast: 0, shift: 0, noise: 0.03}
    # A few tiles hold few cars and bushes, and a network would learn them by their surroundings.
    - {_target_: layerzoo.data.SwapBands, angle: azimuth, width: 0.8, probability: 0.5}
    - {_target_: layerzoo.data.Plant, classes: [0, 2, 3, 4], ground: 1}
    - {_target_: layerzoo.data.Elastic, granularity: 3.0, magnitude: 1.5}
    - {_target_: layerzoo.data.Elastic, granularity: 1.0, magnitude: 0.6}
    # And it would tell them by these features, and not by their shapes.
    - {_target_: layerzoo.data.DropFeatures, columns: [0], probability: 0.4, patch_size: 2.0}
    - {_target_: layerzoo.data.DropFeatures, columns: [1, 2], probability: 0.4, patch_size: 2.0}
    - {_target_: layerzoo.data.DropFeatures, columns: [-6, -5, -4, -3, -2, -1], probability: 0.3, together: false}
model:
  voxel_size: 0.2 # the points' spacing
  point_width: 32 # grass and the ground below it share a voxel
  # The 6 heights, and 13 for the spans between data.height_steps: change the two together.
  late_features: 19 # voxels that see heights learn fewer shapes
  widths: [32, 32, 48, 64, 64, 64]
  depths: [1, 1, 1, 1, 1]
  decoder_widths: [32, 32, 48, 64, 64]
  decoder_depths: [1, 1, 1, 1, 1]
loss:
  label_smoothing: 0.02
  lovasz_weight: 0.5
optimizer:
  lr: 0.01
  weight_decay: 0.2
scheduler:
  pct_start: 0.05
  div_factor: 10.0
  final_div_factor: 100.0
trainer:
  max_epochs: 30
  gradient_clip_val: 1.0
  precision: auto
  tf32: true
  checkpoint_seconds: 60

# @package _global_
data:
  _target_: layerzoo.data.scenes.load_scenes
  root: null # holds train/, test/ and optionally val/
  label_field: null # null: the field called classification, label or class
  classes: null # such as {ground: [2], vegetation: [3, 4, 5]}; null: a class for each code
  features: [] # fields that the model sees, such as [intensity, red, green, blue]
  heights: true # it also sees each point's height above the ground
  height_steps: [] # in file units, such as [0, 0.5, 1.5]: and a finer height, between each two
  voxel_size: null # in file units: it sees one point of each voxel; null: every point
  crop_size: null # in file units: the side of a crop; null: one that holds about num_points
  num_points: 4096 # of a padded crop
  max_points: 100000 # of a packed crop, which otherwise has all the points of its square
  up_axis: z
  samples_per_epoch: 1000 # crops
  point_dropout: 0.0 # a crop loses up to this share of its points
  feature_noise: 0.0 # shifts each field of a crop, in deviations
  cache_dir: null # null: in layerzoo's cache
  batch_size: 8
  num_workers: 2
  augment:
    rotate: true
    mirror: true
    scale: [0.9, 1.1]

trainer:
  max_epochs: 30

# @package _global_
data:
  _target_: layerzoo.data.load_s3dis
  root: null # holds Area_1 to Area_6
  test_area: 5
  val_area: null # held out of training
  features: [red, green, blue] # Pointcept's layout may also have nx, ny, nz
  voxel_size: 0.025 # rooms are stored with one point of each; keep it below the model's
  max_points: 300000 # a larger room keeps those nearest to a random one
  samples_per_epoch: 6120 # 30 for each training room
  point_dropout: 0.0
  cache_dir: null # null: in layerzoo's cache
  batch_size: 12
  num_workers: 8
  transforms:
    - {_target_: layerzoo.data.Rotate, probability: 0.5}
    - {_target_: layerzoo.data.Rotate, axis: x, max_angle: 0.049, probability: 0.5}
    - {_target_: layerzoo.data.Rotate, axis: y, max_angle: 0.049, probability: 0.5}
    - {_target_: layerzoo.data.Scale, low: 0.9, high: 1.1}
    - {_target_: layerzoo.data.Mirror, axes: xy}
    - {_target_: layerzoo.data.Jitter, deviation: 0.005, limit: 4.0}
    - {_target_: layerzoo.data.Elastic, granularity: 0.2, magnitude: 0.4, probability: 0.95}
    - {_target_: layerzoo.data.Elastic, granularity: 0.8, magnitude: 1.6, probability: 0.95}
    - {_target_: layerzoo.data.Color}
    - {_target_: layerzoo.data.Voxelize, size: "${oc.select:model.voxel_size,0.05}"}
    - {_target_: layerzoo.data.Mix3D, probability: 0.8}

task:
  _target_: layerzoo.tasks.AllClassSegmentation

trainer:
  max_epochs: 100

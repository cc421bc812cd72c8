# @package _global_
data:
  _target_: layerzoo.data.load_shapenet_part
  root: null # holds train_test_split/
  num_points: 2048
  normals: false # as features; to turn them with the points, set vector_fields: [[nx, ny, nz]]
  train_on_val: true # as the papers do; false validates on it
  cache_dir: null # null: in layerzoo's cache
  up_axis: y
  num_workers: 4

task:
  _target_: layerzoo.tasks.PartSegmentation

# @package _global_
data:
  _target_: layerzoo.data.shapes.load_shapes
  num_points: 128
  train_size: 1280
  test_size: 500
  noise: 0.01
  augment:
    rotate: true
    mirror: true

trainer:
  max_epochs: 4

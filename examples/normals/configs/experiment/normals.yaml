# @package _global_
defaults:
  - override /data: ellipsoids

task:
  _target_: normals.NormalEstimation
trainer:
  max_epochs: 10

# @package _global_
# The recipe of Wu et al. 2024. They also use normals, which only Pointcept's layout has:
#   'data.features=[red,green,blue,nx,ny,nz]' 'data.vector_fields=[[nx,ny,nz]]'
defaults:
  - override /data: s3dis
  - override /model: ptv3
  - override /loss: cross_entropy_lovasz
  - override /scheduler: one_cycle

data:
  voxel_size: 0.01
  transforms:
    - {_target_: layerzoo.data.Rotate, probability: 0.5}
    - {_target_: layerzoo.data.Rotate, axis: x, max_angle: 0.049, probability: 0.5}
    - {_target_: layerzoo.data.Rotate, axis: y, max_angle: 0.049, probability: 0.5}
    - {_target_: layerzoo.data.Scale, low: 0.9, high: 1.1}
    - {_target_: layerzoo.data.Mirror, axes: xy}
    - {_target_: layerzoo.data.Jitter, deviation: 0.005, limit: 4.0}
    - {_target_: layerzoo.data.Color}
    - {_target_: layerzoo.data.Voxelize, size: "${model.voxel_size}"}
    - {_target_: layerzoo.data.Mix3D, probability: 0.8}
model:
  voxel_size: 0.02
optimizer:
  lr: 0.006
  weight_decay: 0.05
  decay_norms_and_biases: true
  groups: [{match: "*block*", lr: 0.0006}]
scheduler:
  pct_start: 0.05
  div_factor: 10.0
  final_div_factor: 1000.0
trainer:
  precision: auto
  tf32: true

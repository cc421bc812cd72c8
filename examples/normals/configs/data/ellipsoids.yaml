_target_: normals.load_ellipsoids
num_points: 256
val_fraction: 0.1
transforms:
  - { _target_: layerzoo.data.Scale, low: 0.8, high: 1.25, per_axis: true }
  - { _target_: layerzoo.data.Rotate, axis: x }
  - { _target_: layerzoo.data.Rotate, axis: z }

_target_: layerzoo.models.PointNeXt
width: 32
strides: [2, 2, 2, 2]
radius: 0.15
radius_scaling: 1.5
k: 32
dropout: 0.5

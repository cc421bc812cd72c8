_target_: layerzoo.models.PointNet2
# One entry for each stage.
strides: [2, 4]
radii: [0.2, 0.4]
k: [32, 64]
widths: [[64, 64, 128], [128, 128, 256]]

global_widths: [256, 512, 1024]
xyz_features: false
dropout: 0.5

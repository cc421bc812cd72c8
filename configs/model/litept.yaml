_target_: layerzoo.models.LitePT
voxel_size: 0.05 # in the points' unit
xyz_features: false # the first layer sees the coordinates too; or one of them, such as z
point_width: 0 # of MLPs on each point, for voxels that hold several classes; 0: none
late_features: 0 # so many of the last features skip the voxels, and reach only the later MLP
# Finest level first.
widths: [36, 72, 144, 252, 504]
depths: [2, 2, 2, 6, 2]
decoder_widths: [72, 72, 144, 252]

conv_levels: 3
head_channels: 18
patch_size: 1024
drop_path: 0.3
shuffle_orders: true

_target_: layerzoo.models.SpUNet
voxel_size: 0.05 # in the points' unit
xyz_features: false # the first layer sees the coordinates too; or one of them, such as z
point_width: 0 # of MLPs on each point, for voxels that hold several classes; 0: none
late_features: 0 # so many of the last features skip the voxels, and reach only the later MLP
# Finest level first.
widths: [32, 32, 64, 128, 256]
depths: [2, 3, 4, 6]
decoder_widths: [96, 96, 128, 256]
decoder_depths: [2, 2, 2, 2]

# @package _global_
data:
  _target_: layerzoo.data.load_semantic_kitti
  root: null # holds sequences/ or dataset/sequences/
  train_sequences: [0, 1, 2, 3, 4, 5, 6, 7, 9, 10]
  test_sequences: [8] # the benchmark's validation set; the labels of 11 to 21 are not published
  val_sequences: [] # held out of training
  bounds: null # the lowest and highest corner of a box that farther points are moved onto
  batch_size: 4
  num_workers: 4
  transforms:
    - {_target_: layerzoo.data.Rotate, probability: 0.5}
    - {_target_: layerzoo.data.Scale, low: 0.9, high: 1.1}
    - {_target_: layerzoo.data.Mirror, axes: xy}
    - {_target_: layerzoo.data.Jitter, deviation: 0.005, limit: 4.0}
    - {_target_: layerzoo.data.Clamp, bounds: "${data.bounds}"}
    - {_target_: layerzoo.data.Voxelize, size: "${oc.select:model.voxel_size,0.05}"}
    - {_target_: layerzoo.data.Mix3D, probability: 0.8}

task:
  _target_: layerzoo.tasks.AllClassSegmentation

trainer:
  checkpoint_seconds: 60 # an epoch over a few sweeps is shorter than saving a scene network

# @package _global_
data:
  _target_: layerzoo.data.modelnet40.load_modelnet40
  root: null
  num_points: 1024
  up_axis: y # of the published archive; only augment.rotate and augment.mirror read it
  augment:
    scale: [0.6667, 1.5]
    shift: 0.2
    shuffle: true

# @package _global_
data:
  _target_: layerzoo.data.folder.load_folder
  root: null # holds <class>/*, <class>/<train|test>/* or <train|test>/<class>/*
  num_points: 1024
  up_axis: z # augment.rotate turns about it
  test_fraction: 0.2 # of each class, where there are no test folders
  cache_dir: null # null: in layerzoo's cache
  augment:
    rotate: true
    scale: [0.8, 1.25]
    shift: 0.1
    shuffle: true

trainer:
  max_epochs: 50

defaults:
  - _self_
  - logger: csv
  - model: stack
  - layer: neighbor_conv
  - loss: cross_entropy
  - optimizer: adamw
  - scheduler: cosine
  - data: shapes
  - trainer: default
  - optional pairing: ${data}_${loss} # settings for one data source with one loss
  - experiment: null

seed: 0
output_dir: null # null: runs/<date>_<time>
resume: null # a run folder, or auto to go on if output_dir holds a run
init_from: null # a checkpoint to fine-tune
task: auto # what the data is for, unless named here

trainer:
  max_epochs: 50 # here, so that a data file can set its own

# Keys that every data source has. A source receives those that its function names.
data:
  batch_size: 32 # per device
  num_points: 1024
  up_axis: z
  val_fraction: 0.0
  split_seed: 0 # apart from seed, so that runs share their validation set
  num_workers: 0 # for streamed sets
  augment:
    rotate: false # by any angle about the up axis
    tilt: 0.0 # deviation of a small turn about each axis, in radians
    mirror: false
    scale: [1.0, 1.0]
    per_axis: true # a factor for each axis
    shift: 0.0
    jitter: 0.0 # deviation of the noise on each point
    shuffle: false # the order of the points

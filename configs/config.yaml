defaults:
  - _self_
  - logger: csv
  - callbacks: null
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
task: auto # what the data is for, unless named here or given as a _target_
monitor: null # the score that picks best.ckpt and goes to a sweeper; null: the task's own
monitor_mode: null # max or min; null: as the name suggests
votes: 1 # augmented passes that the test averages
notes: {} # any keys of your own

callbacks: {} # by name, each with a _target_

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
  packed: null # batches of clouds that differ in size; null: with a scene network
  transforms: [] # each a _target_, run on the device after augment
  vector_fields: [] # such as [[nx, ny, nz]]: features that turn with the points
  augment:
    rotate: false # by any angle about the up axis
    tilt: 0.0 # deviation of a small turn about each axis, in radians
    mirror: false
    scale: [1.0, 1.0]
    per_axis: true # a factor for each axis
    shift: 0.0
    jitter: 0.0 # deviation of the noise on each point
    shuffle: false # the order of the points

layer: null
seed: 0
output_dir: /study/segmentation
resume: null
init_from: null
task: auto
trainer:
  max_epochs: 1
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  deterministic: false
  sync_batchnorm: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  check_val_every_n_epoch: 1
  log_every_n_steps: 50
  enable_progress_bar: true
  tf32: false
  cuda_graphs: false
  compile: false
data:
  batch_size: 8
  num_points: 192
  up_axis: z
  val_fraction: 0.0
  split_seed: 0
  num_workers: 0
  augment:
    rotate: true
    tilt: 0.0
    mirror: true
    scale:
    - 0.9
    - 1.1
    per_axis: true
    shift: 0.0
    jitter: 0.0
    shuffle: false
  _target_: layerzoo.data.scenes.load_scenes
  root: /study/villages
  label_field: null
  classes:
    ground:
    - 2
    tree:
    - 5
    - 4
    house:
    - 6
  features:
  - intensity
  - user_data
  heights: true
  voxel_size: 0.5
  crop_size: 12
  samples_per_epoch: 16
  point_dropout: 0.0
  feature_noise: 0.0
  cache_dir: /study/cache
logger:
  _target_: null
model:
  _target_: layerzoo.models.PointNeXt
  width: 4
  strides:
  - 1
  - 4
  radius: 0.3
  radius_scaling: 1.5
  k: 8
  dropout: 0.5
loss:
  _target_: layerzoo.nn.CrossEntropyLoss
  tasks:
  - classification
  - segmentation
  weight: balanced
  label_smoothing: 0.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.002
  weight_decay: 0.05
  decay_norms_and_biases: false
scheduler:
  _target_: layerzoo.training.optimization.Cosine
  epochs: 2
  min_lr: 0.0
  warmup_epochs: 0
choices:
  experiment: null
  data: scenes
  model: pointnext
  layer: null
  loss: cross_entropy
  optimizer: adamw
  scheduler: cosine
  trainer: default
  logger: csv

layer:
  _target_: layerzoo.nn.NeighborConv
seed: 0
output_dir: /study/classification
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
  num_points: 32
  up_axis: z
  val_fraction: 0.25
  split_seed: 0
  num_workers: 0
  augment:
    rotate: true
    tilt: 0.0
    mirror: true
    scale:
    - 1.0
    - 1.0
    per_axis: true
    shift: 0.0
    jitter: 0.0
    shuffle: false
  _target_: layerzoo.data.shapes.load_shapes
  train_size: 32
  test_size: 11
  noise: 0.01
logger:
  _target_: null
model:
  _target_: layerzoo.models.Stack
  widths:
  - 8
  embedding: 8
  k: 4
loss:
  _target_: layerzoo.nn.CrossEntropyLoss
  tasks:
  - classification
  - segmentation
  weight: null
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
  data: shapes
  model: stack
  layer: neighbor_conv
  loss: cross_entropy
  optimizer: adamw
  scheduler: cosine
  trainer: default
  logger: csv

tensorboard:
  _target_: layerzoo.runner.loggers.TensorBoard
  name: tensorboard
  version: ""
  default_hp_metric: false

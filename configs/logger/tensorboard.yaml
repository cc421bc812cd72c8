_target_: lightning.pytorch.loggers.TensorBoardLogger
name: tensorboard
version: ""
default_hp_metric: false

wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  project: layerzoo
  offline: false

early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: null # null: the run's monitor, or train/loss if there is no validation
  mode: null
  patience: 10 # validations

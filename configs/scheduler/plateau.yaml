_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
monitor: null # null: the run's monitor, or train/loss if there is no validation
factor: 0.5
patience: 5

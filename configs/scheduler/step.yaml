_target_: torch.optim.lr_scheduler.StepLR
step_size: 20
gamma: 0.7

_target_: torch.optim.lr_scheduler.PolynomialLR
interval: step
total_iters: null # null: all steps of the run
power: 0.9

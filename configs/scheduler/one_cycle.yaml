# Peaks at optimizer.lr, and steps after every batch.
_target_: torch.optim.lr_scheduler.OneCycleLR
pct_start: 0.3
div_factor: 25.0
final_div_factor: 10000.0

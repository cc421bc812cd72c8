_target_: torch.nn.MSELoss
tasks: [regression]

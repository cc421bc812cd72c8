_target_: torch.optim.Adam
lr: 0.001
weight_decay: 0.0
decay_norms_and_biases: false

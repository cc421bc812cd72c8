_target_: torch.optim.SGD
lr: 0.1
momentum: 0.9
weight_decay: 0.0001
decay_norms_and_biases: false

_target_: torch.optim.AdamW
lr: 0.002
weight_decay: 0.05
decay_norms_and_biases: false

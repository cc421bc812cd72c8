_target_: layerzoo.training.optimization.Cosine
epochs: null # null: trainer.max_epochs
min_lr: 0.0
warmup_epochs: 0

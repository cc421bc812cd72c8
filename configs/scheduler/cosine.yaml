_target_: layerzoo.tasks.Cosine
epochs: null # null: trainer.max_epochs
min_lr: 0.0
warmup_epochs: 0

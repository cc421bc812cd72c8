# Arguments of lightning.Trainer. Others, such as max_epochs, can be added.
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: 32-true # or bf16-mixed, 16-mixed; auto and auto-16 are those two where a GPU has them
deterministic: false
sync_batchnorm: false
accumulate_grad_batches: 1
gradient_clip_val: null
check_val_every_n_epoch: 1
log_every_n_steps: 50
enable_progress_bar: true

# layerzoo's own. The first two act on a GPU only.
tf32: false
cuda_graphs: auto # for models known to be safe; or true, false
compile: false # true, or the name of a torch.compile backend

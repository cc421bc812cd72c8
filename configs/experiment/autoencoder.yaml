# @package _global_
# Rebuilds each cloud from one vector. Combine it with any data=, model= and loss=sinkhorn or emd.
defaults:
  - override /loss: chamfer
  - override /trainer: fast

task: reconstruction

data:
  augment: # test clouds are centred and of one size
    scale: [1.0, 1.0]
    shift: 0.0
trainer:
  max_epochs: 15
optimizer:
  lr: 0.001

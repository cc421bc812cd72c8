# @package _global_
# The recipe of dgcnn.pytorch. Its network takes the category in the head; this one, with the points.
defaults:
  - override /data: shapenet_part
  - override /model: dgcnn
  - override /optimizer: sgd
  - override /trainer: fast

model:
  k: 40
trainer:
  max_epochs: 200
optimizer:
  lr: 0.1
  weight_decay: 0.0001
  decay_norms_and_biases: true
scheduler:
  min_lr: 0.001
loss:
  label_smoothing: 0.2041 # their 0.2, which is spread over the 49 wrong parts only

_target_: support.training_parts.load_blobs
num_points: 8
augment:
  jitter: 0.05
  shuffle: true

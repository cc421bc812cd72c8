_target_: layerzoo.data.shapes.load_shapes
num_points: 256
train_size: 2000
test_size: 500
noise: 0.01
augment:
  rotate: true
  mirror: true

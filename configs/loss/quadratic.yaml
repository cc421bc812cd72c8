_target_: layerzoo.nn.QuadraticLoss
tasks: [classification, segmentation]
one_hot: true # compares the softmax with the one-hot label
scale: 2.0

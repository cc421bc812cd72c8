_target_: my_loss.SquaredHingeLoss
tasks: [classification]
margin: 1.0

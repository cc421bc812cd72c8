_target_: layerzoo.nn.ChamferLoss
tasks: [reconstruction]
metric: squared # or euclidean

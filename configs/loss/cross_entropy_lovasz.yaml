_target_: layerzoo.nn.CrossEntropyLovaszLoss
tasks: [segmentation]
weight: null # of the cross entropy: one number a class, or balanced
label_smoothing: 0.0
lovasz_weight: 1.0

_target_: layerzoo.nn.CrossEntropyLoss
tasks: [classification, segmentation]
weight: null # one number a class, or balanced
label_smoothing: 0.0

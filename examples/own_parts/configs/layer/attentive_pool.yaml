_target_: my_layer.AttentivePool
hidden: 16

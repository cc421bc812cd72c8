_target_: layerzoo.nn.EdgeConv
negative_slope: 0.2

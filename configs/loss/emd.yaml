_target_: layerzoo.nn.EarthMoversLoss
tasks: [reconstruction]
tolerance: 0.01 # the relative error that is proven for each pair

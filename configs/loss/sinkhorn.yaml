_target_: layerzoo.nn.SinkhornLoss
tasks: [reconstruction]
blur: 0.05 # in the points' units; shapes fill a sphere of radius 1
scaling: 0.5

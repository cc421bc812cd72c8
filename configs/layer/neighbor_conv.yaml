_target_: layerzoo.nn.NeighborConv

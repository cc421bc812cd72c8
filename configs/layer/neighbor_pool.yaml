_target_: layerzoo.nn.NeighborPool

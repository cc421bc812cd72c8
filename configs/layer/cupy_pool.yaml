_target_: layerzoo.nn.CupyPool

_target_: layerzoo.models.Stack

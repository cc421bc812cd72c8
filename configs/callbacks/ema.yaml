ema:
  _target_: layerzoo.callbacks.EMA
  decay: 0.999

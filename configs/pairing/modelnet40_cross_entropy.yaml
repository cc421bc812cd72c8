# @package _global_
loss:
  label_smoothing: 0.2 # usual here, where classes such as plant and flower_pot overlap

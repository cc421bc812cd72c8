# On a CPU this is the same as the default.
defaults:
  - default
  - _self_

precision: auto
tf32: true
cuda_graphs: true

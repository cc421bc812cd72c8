defaults:
  - cross_entropy
  - _self_

focal_gamma: 2.0

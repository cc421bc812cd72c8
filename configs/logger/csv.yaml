# metrics.csv is written whichever logger is chosen.
_target_: null

# @package hydra
# "." leaves the folders to layerzoo: output_dir, or else runs/<date>_<time>.
run:
  dir: .
sweep:
  dir: .
  subdir: .
callbacks:
  layerzoo:
    _target_: layerzoo.runner.sweep.Planner

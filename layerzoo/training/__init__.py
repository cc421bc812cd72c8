"""Tasks, checkpoints and run folders. Importing this package alone loads nothing heavy."""

"""One module per family of ops, each with a `cases(setup)` generator."""

"""Exact, fast point-cloud layers for PyTorch."""

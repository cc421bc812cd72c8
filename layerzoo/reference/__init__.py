"""Each op in plain PyTorch: the tests' oracle, and the path for devices without kernels."""

"""Lets torch.compile read a setting that it can't trace. Apart, as this imports the compiler."""

import torch


@torch.compiler.assume_constant_result
def matmul_precision() -> str:
    return str(torch.backends.cuda.matmul.fp32_precision)

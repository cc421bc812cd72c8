"""The bare kernels of a transformer's blocks, for nodes that have checked their arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerzoo.nn._fusing import is_stock
from layerzoo.nn._nodes import is_eager
from layerzoo.nn._shared_mlp import compute_dtype
from layerzoo.ops import _layer_norm, _linear

linear = torch.ops.layerzoo._linear.default._op
linear_backward = torch.ops.layerzoo._linear_backward.default._op
feed_forward = torch.ops.layerzoo._feed_forward.default._op
feed_forward_backward = torch.ops.layerzoo._feed_forward_backward.default._op
layer_norm_add = torch.ops.layerzoo._layer_norm_add.default._op
add_layer_norm = torch.ops.layerzoo._add_layer_norm.default._op
layer_norm_backward = torch.ops.layerzoo._layer_norm_backward.default._op
patch_attention = torch.ops.layerzoo.patch_attention.default._op
patch_attention_backward = torch.ops.layerzoo.patch_attention_backward.default._op


def parameters_for(rows: Tensor, layers: Sequence[Any], classes: Sequence[type]) -> list[Tensor]:
    """Each layer's weight and bias, if a node may train them on these rows; else none."""
    if not is_eager() or not torch.is_grad_enabled():
        return []
    found: list[Tensor] = []
    for layer, wanted in zip(layers, classes, strict=True):
        if not is_stock(layer, wanted):
            return []
        weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
        if weight is None or bias is None or weight.dtype != torch.float32:
            return []
        found += weight, bias
    return found if found[1].shape[0] == rows.shape[1] and serve(rows, found[0]) else []


def serve(rows: Tensor, weight: Tensor) -> bool:
    return (
        _linear.has_kernel(rows, weight)
        and _layer_norm.has_kernel(rows)
        and rows.dtype == compute_dtype(rows)
        and rows.device == weight.device
    )

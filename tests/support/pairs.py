"""Batches of pairs of clouds, for the point-set losses."""

import math

import torch


def with_nan_padding(points, lengths):
    is_padding = torch.arange(points.shape[1], device=points.device) >= lengths[:, None]
    return points.masked_fill(is_padding[..., None], math.nan)


def loss_and_gradients(loss, x, y, upstream=None, **options):
    """The loss and its gradients in both clouds, as float64 on the CPU."""
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    value = loss(x, y, **options)
    upstream = torch.ones_like(value) if upstream is None else upstream.to(value)
    gradients = torch.autograd.grad(value, (x, y), upstream)
    return [result.detach().cpu().double() for result in (value, *gradients)]


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())

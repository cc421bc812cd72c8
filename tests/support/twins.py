"""Holds a module with fused layers to its plain twin."""

import copy
from unittest import mock

import torch

from layerzoo.nn import _eager
from support.plain_layers import as_plain

# Relative to each tensor's norm.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 0.015}


def unsettle(module):
    """Gives every BatchNorm scales of both signs and of 0, and unusual running statistics."""
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm1d) and norm.affine:
            with torch.no_grad():
                norm.weight.uniform_(0.5, 1.5).mul_(torch.randn_like(norm.weight).sign())[0] = 0
                norm.bias.normal_(std=0.5)
                norm.running_mean.normal_(std=0.3)
                norm.running_var.uniform_(0.5, 2)
    return module


def with_exact_products(module, features):
    """Rounds weights and features to small integers, whose products no float type rounds.

    Rounding would move maxima, and with them whole gradients. Integers also tie often.
    """
    for linear in module.modules():
        if isinstance(linear, torch.nn.Linear):
            linear.weight.data.random_(-1, 2)
    return features.round().clamp(-2, 2)


def composed():
    """A context in which layers run op by op, as they do under a compiler."""
    return mock.patch.object(_eager, "is_available", lambda *_: False)


def run(module, inputs, dtype=None, learns_points=False, **options):
    """The result, every gradient under a fixed random upstream one, and the buffers, by name."""
    inputs = [
        x.detach().to(dtype or x.dtype).requires_grad_()
        if x is not None and x.is_floating_point()
        else x
        for x in inputs
    ]
    if len(inputs) > 1:  # Coordinates that need a gradient keep a layer from its shortcut.
        inputs[0].requires_grad_(learns_points)
    module.zero_grad()
    result = module(*inputs, **options)
    result = result[1] if isinstance(result, tuple) else result
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    result.backward(upstream.bfloat16().to(result))
    return {
        "result": result.detach(),
        **{f"input {i}": x.grad for i, x in enumerate(inputs) if x is not None},
        **{name: parameter.grad for name, parameter in module.named_parameters()},
        **{name: buffer.clone() for name, buffer in module.named_buffers()},
    }


def assert_near(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if value is None:
            assert found[name] is None, name
            continue
        assert found[name].shape == value.shape, name
        error = (found[name].to(value) - value).double().norm()
        # The floor is for gradients that are 0 but for rounding, such as a bias before a norm.
        assert error <= tolerance * value.double().norm().clamp(min=0.1), f"{name}: {error:.3g}"


def assert_matches_twin(module, *inputs):
    """Op by op and as one call. The twin runs in float64 on the same rounded inputs and weights."""
    dtype = next(module.parameters()).dtype
    expected = run(as_plain(module).double(), inputs, torch.float64, learns_points=True)
    with composed():
        found = run(copy.deepcopy(module), inputs, learns_points=True)
    assert found["result"].dtype == dtype
    assert_near(found, expected, TOLERANCES[dtype])

    if dtype.itemsize == 2:  # The shortcut takes float32 norms, as under autocast.
        for norm in module.modules():
            if isinstance(norm, torch.nn.BatchNorm1d):
                norm.float()
    found = run(module, inputs)
    assert found["result"].dtype == dtype
    assert_near(found, expected | ({"input 0": None} if len(inputs) > 1 else {}), TOLERANCES[dtype])

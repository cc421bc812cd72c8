from contextlib import nullcontext

import pytest
import torch

from layerzoo import nn
from layerzoo.models.transformer_layers import AttentionBlock, ConvBlock
from layerzoo.nn import _row_kernels as kernels
from layerzoo.ops import voxelize
from layerzoo.reference import layer_norm, linear, patch_attention


@pytest.fixture
def dtype(device, monkeypatch):
    """The nodes need a GPU's kernels, for which their references stand in on the CPU."""
    if device.type == "cuda":
        weight = torch.ones(8, 8, device=device)
        if not kernels.serve(weight.half(), weight):
            pytest.skip("the linear maps have no kernels for this card")
        return torch.float16
    for module in (layer_norm, linear, patch_attention):
        for name, function in vars(module).items():
            if getattr(function, "__module__", "") == module.__name__ and hasattr(kernels, name):
                monkeypatch.setattr(kernels, name, function)
    monkeypatch.setattr(kernels, "serve", lambda *_: True)
    return torch.float32


def scene(device, dtype, channels, count=700):
    offsets = torch.tensor([0, count // 5, count], device=device)
    grid = nn.VoxelGrid.of(voxelize(torch.randn(count, 3, device=device), 0.3, offsets=offsets))
    features = torch.randn(len(grid.coords), channels, device=device, dtype=dtype)
    return nn.SparseTensor(features.requires_grad_(), grid)


def assert_node_is_its_layers(block, child, call, rows, twice=False):
    """A hook on `child` makes the layers run one by one."""
    for parameter in block.parameters():
        parameter.data += torch.randn_like(parameter) / 9
    leaves, outcomes = [rows, *block.parameters()], []
    for is_node in (True, False):
        torch.manual_seed(1)
        hook = nullcontext() if is_node else child.register_forward_hook(lambda *_: None)
        with hook, torch.autocast("cuda", enabled=rows.is_cuda):
            out = call()
        assert ("BlockBackward" in out.grad_fn.name()) == is_node
        found = torch.autograd.grad(out.sin().sum(), leaves, create_graph=twice)
        if twice:
            found = torch.autograd.grad(found[0].square().sum() / 100, leaves)
        outcomes.append([out, *found])
    for ours, theirs in zip(*outcomes, strict=True):
        tolerance = 4 * torch.finfo(rows.dtype).eps * (1 + twice) + 1e-5
        assert (ours.float() - theirs).norm() <= tolerance * theirs.float().norm()


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("is_identity", [False, True])
def test_convolution(device, dtype, is_identity, twice):
    block, x = ConvBlock(36).to(device), scene(device, dtype, 36)

    def call():
        return block(x, None if is_identity else x.features.cos()).features

    assert_node_is_its_layers(block, block.linear, call, x.features, twice)


@pytest.mark.parametrize(
    ("head", "drop", "count"), [(16, 0, 700), (18, 0.3, 700), (16, 0.3, 700), (18, 0.3, 0)]
)
def test_attention(device, dtype, head, drop, count):
    block, x = (
        AttentionBlock(2 * head, head, 300, drop).to(device),
        scene(device, dtype, 2 * head, count),
    )
    order = torch.arange(len(x.features), device=device)
    arguments = x.features, order, x.grid.offsets, x.grid.coords if head == 18 else None
    assert_node_is_its_layers(block, block.mlp.expand, lambda: block(*arguments), x.features)


def test_attention_takes_a_batch_of_gradients(device, dtype):
    block, x = AttentionBlock(32, 16, 300, 0.3).to(device), scene(device, dtype, 32, 50)
    with torch.autocast("cuda", enabled=device.type == "cuda"):
        out = block(x.features, torch.arange(len(x.features), device=device), x.grid.offsets)
    upstream = torch.randn(2, *out.shape).to(out)

    def gradient(grad):
        return torch.autograd.grad(out, x.features, grad, retain_graph=True)[0]

    expected = torch.stack([gradient(grad) for grad in upstream])
    found = torch.autograd.grad(out, x.features, upstream, is_grads_batched=True)[0]
    assert (found - expected).norm() <= (4 * torch.finfo(dtype).eps + 1e-5) * expected.norm()


@pytest.mark.parametrize("silent", ["attention.output", "mlp.contract"])
def test_a_branch_that_is_not_dropped_makes_up_for_those_that_are(silent):
    block, rows = AttentionBlock(8, 4, 16, 0.25).double(), torch.randn(1000, 8).double()
    for parameter in block.get_submodule(silent).parameters():
        parameter.data.zero_()
    arguments = rows, torch.arange(1000), torch.tensor([0, 1000])
    drawn, whole = (block.train(training)(*arguments) - rows for training in (True, False))
    kept = drawn.any(dim=1)
    assert 700 < kept.sum() < 800
    torch.testing.assert_close(drawn[kept], whole[kept] / 0.75)

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support.ops import assert_graph_replays, assert_repeats, laid_out
from torch import nn

from layerzoo import ops
from layerzoo.nn import CrossEntropyLovaszLoss, PatchAttention
from layerzoo.nn._row_layers import FeedForward, RowLinear, RowNorm
from layerzoo.ops._linear import has_kernel

SIZES = [
    (0, 8, 32),
    (50, 6, 19),
    (1, 36, 72),
    *(
        pytest.param(*sizes, marks=pytest.mark.cuda)
        for sizes in [(70001, 32, 96), (9000, 252, 756), (999, 96, 19), (40000, 512, 520)]
    ),
]
TYPES = [torch.float32, torch.float16, torch.bfloat16]


def assert_matches_float64(layer, plain, dtype, *inputs):
    """In values and all gradients. `plain` takes the inputs, then the parameters."""
    if len(inputs[0]) > 100 and not inputs[0].is_cuda:
        pytest.skip("large sizes are for the kernels")
    leaves = [*(tensor.requires_grad_() for tensor in inputs), *layer.parameters()]
    wide = [tensor.detach().double().requires_grad_() for tensor in leaves]
    with torch.autocast(inputs[0].device.type, dtype) if dtype != torch.float32 else nullcontext():
        found = [layer(*inputs)]
    expected, upstream = [plain(*wide)], torch.randn_like(found[0])
    found += torch.autograd.grad(found[0], leaves, upstream)
    expected += torch.autograd.grad(expected[0], wide, upstream.double())
    assert found[0].dtype == dtype
    for ours, truth in zip(found, expected, strict=True):
        assert (ours - truth).norm() <= (2 * torch.finfo(dtype).eps + 1e-5) * truth.norm()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("rows", "before", "after"), SIZES)
def test_row_linear_is_linear(device, dtype, rows, before, after):
    layer = RowLinear(before, after, bias=rows != 1).to(device)
    assert_matches_float64(layer, F.linear, dtype, torch.randn(rows, before, device=device))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("rows", "channels", "hidden"), SIZES)
def test_feed_forward_is_the_formula(device, dtype, rows, channels, hidden):
    scale = (torch.rand(rows) < 0.7).to(device, dtype) * 1.5 if rows > 1 else None

    def plain(x, residual, *parameters):
        branch = F.linear(F.gelu(F.linear(x, *parameters[:2])), *parameters[2:])
        return residual + (branch if scale is None else scale[:, None] * branch)

    layer = FeedForward(channels, hidden).to(device)
    layer.register_forward_pre_hook(lambda _, inputs: (*inputs, scale))
    x, residual = torch.randn(2, rows, channels).to(device, dtype)
    assert_matches_float64(layer, plain, dtype, 3 * x, residual / 8)


def test_feed_forward_keeps_no_hidden_rows_and_calls_a_hooked_layer(device):
    layer, rows, saved = FeedForward(8, 32).to(device), torch.randn(50, 8, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(rows, rows)
    assert {tuple(tensor.shape) for tensor in saved if len(tensor) == 50} == {(50, 8)}
    layer.contract.register_forward_hook(lambda *call: 0 * call[2])
    assert torch.equal(layer(rows, rows), rows)


@pytest.mark.cuda
def test_the_kernels_keep_the_conventions():
    layer, rows = FeedForward(36, 144).cuda(), torch.randn(3000, 36).cuda().half()
    if not has_kernel(rows, layer.expand.weight):
        pytest.skip("the linear maps have no kernels for this card")

    def call(x, *_):
        with torch.autocast("cuda", cache_enabled=False):
            return layer.expand(layer(x, x))

    for layout in ("misaligned", "strided"):
        assert torch.equal(call(laid_out(rows, layout)), call(rows))
    assert_graph_replays(call, rows.requires_grad_())
    assert_repeats(call, rows, *layer.parameters())


def test_one_patch_is_torchs_multi_head_attention(device):
    ours, theirs = PatchAttention(12, 3).to(device), nn.MultiheadAttention(12, 3).to(device)
    theirs.in_proj_weight, theirs.in_proj_bias = ours.qkv.weight, ours.qkv.bias
    theirs.out_proj = ours.output
    rows = torch.randn(9, 12, device=device)
    found = ours(rows, torch.randperm(9, device=device))
    torch.testing.assert_close(found, theirs(rows, rows, rows)[0])
    with pytest.raises(ValueError, match="heads must divide channels"):
        PatchAttention(12, 5)


def test_the_two_losses_are_added():
    logits, target = torch.randn(20, 3), torch.randint(-1, 3, (20,))
    weight = torch.tensor([1.0, 2, 3])
    found = CrossEntropyLovaszLoss(weight=weight, ignore_index=-1, lovasz_weight=0.5)(
        logits, target
    )
    entropy = F.cross_entropy(logits, target, weight, ignore_index=-1)
    torch.testing.assert_close(
        found, entropy + ops.lovasz_softmax(logits, target, ignore_index=-1) / 2
    )


def test_attention_passes_its_options_on():
    layer, rows = PatchAttention(12, 1, 4, rotary_base=7), torch.randn(9, 12)
    order, offsets, coords = torch.arange(9), torch.tensor([0, 3, 9]), torch.randint(20, (9, 3))
    qkv = layer.qkv(rows).view(9, 3, 1, 12)
    attended = ops.patch_attention(qkv, order, 4, offsets=offsets, coords=coords, rotary_base=7)
    expected = layer.output(attended.flatten(1))
    torch.testing.assert_close(layer(rows, order, offsets, coords), expected)


def test_row_norm_is_layer_norm_with_its_own_eps(device):
    layer = RowNorm(8, eps=0.5).to(device)
    for parameter in layer.parameters():
        parameter.data.normal_()
    (rows, branch), scale = torch.randn(2, 5, 8, device=device), torch.rand(5, device=device)
    total, plain = rows + scale[:, None] * branch, nn.LayerNorm.forward
    torch.testing.assert_close(layer(rows, branch), plain(layer, rows) + branch)
    torch.testing.assert_close(layer.of_sum(rows, branch, scale), (total, plain(layer, total)))


def test_label_smoothing_acts_on_the_cross_entropy_alone():
    logits, target = torch.randn(20, 3), torch.randint(3, (20,))
    entropy = F.cross_entropy(logits, target, label_smoothing=0.2)
    found = CrossEntropyLovaszLoss(label_smoothing=0.2)(logits, target)
    torch.testing.assert_close(found, entropy + ops.lovasz_softmax(logits, target))

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from layerzoo import ops
from layerzoo.nn import CrossEntropyLovaszLoss, PatchAttention
from layerzoo.nn._transformer_parts import FeedForward


@pytest.mark.parametrize("autocast", [False, True])
def test_feed_forward_has_the_plain_gradients_and_keeps_no_hidden_rows(device, autocast):
    layer, rows = FeedForward(8, 32).to(device), torch.randn(50, 8, device=device).requires_grad_()
    saved, results = [], []
    with torch.autocast(device.type, torch.bfloat16, autocast):
        expected = layer.contract(F.gelu(layer.expand(rows)))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            found = layer(rows)
    for result in (found, expected):
        leaves = [rows, *layer.parameters()]
        results.append([result, *torch.autograd.grad(result.sin().sum(), leaves)])
    torch.testing.assert_close(*results)
    assert {tuple(tensor.shape) for tensor in saved if len(tensor) == 50} == {(50, 8)}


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

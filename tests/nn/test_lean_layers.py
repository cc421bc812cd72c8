import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from layerzoo import nn
from layerzoo.nn._lean_layers import LeanInverseConv, LinearNorm, Stem
from layerzoo.nn._row_layers import RowLinear
from layerzoo.ops import voxelize


def net_of(device, stem=Stem, up=LeanInverseConv, last=LinearNorm):
    torch.manual_seed(0)
    layers = [
        stem(3, 8, 5, norm=nn.BatchNormAct(8)),
        nn.SparseConv(8, 8),
        up(8, 8, norm=nn.BatchNormAct(8)),
        last(RowLinear(8, 4), nn.BatchNormAct(4)),
    ]
    return torch.nn.ModuleList(layers).to(device), torch.randn(200, 3).to(device)


def run(net, points):
    voxels = voxelize(points, 0.5, levels=2)
    fine = net[0](nn.SparseTensor(voxels.pool(points), nn.VoxelGrid.of(voxels)))
    return net[3](net[2](net[1](fine), fine).features).float().sin().sum()


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_gradients_are_those_of_the_plain_layers(device, is_mixed, is_checkpointed):
    outcomes = []
    for classes in ((), (nn.SubmanifoldConv, nn.InverseConv, torch.nn.Sequential)):
        net, points = net_of(device, *classes)
        with torch.autocast(device.type, torch.bfloat16, is_mixed):
            if is_checkpointed:
                loss = checkpoint(run, net, points, use_reentrant=False)
            else:
                loss = run(net, points)
        outcomes.append(torch.autograd.grad(loss, list(net.parameters())))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_the_inputs_of_the_norms_are_not_kept():
    (net, points), kept = net_of("cpu"), []
    for norm in (net[0].norm, net[2].norm, net[3][1]):
        norm.register_forward_pre_hook(
            lambda _, rows: kept.append(weakref.ref(rows[0].untyped_storage()))
        )
    loss = run(net, points)
    assert [storage() is not None for storage in kept] == [True, False, False]
    net[2].norm.norm.weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from layerzoo import nn
from layerzoo.nn._lean_layers import LeanInverseConv, LeanSparseConv, LinearNorm, Stem
from layerzoo.nn._row_layers import RowLinear
from layerzoo.ops import voxelize

PLAIN = nn.SubmanifoldConv, nn.SparseConv, nn.InverseConv, torch.nn.Sequential
LEAN = Stem, LeanSparseConv, LeanInverseConv, LinearNorm


def net_of(device, classes, keeps=False):
    torch.manual_seed(0)
    stem, down, up, last = classes
    layers = [
        stem(3, 8, 5, bias=False, norm=nn.BatchNormAct(8, "gelu")),
        down(8, 8, bias=False, norm=nn.BatchNormAct(8)),
        up(8, 8, bias=False, norm=nn.BatchNormAct(8)),
        last(RowLinear(8, 4, bias=keeps), nn.BatchNormAct(4, None)),
    ]
    layers[3].keeps_product = keeps
    return torch.nn.ModuleList(layers).to(device), torch.randn(200, 3).to(device).requires_grad_()


def run(net, points):
    voxels = voxelize(points, 0.5, levels=2)
    fine = net[0](nn.SparseTensor(voxels.pool(points), nn.VoxelGrid.of(voxels)))
    return net[3](net[2](net[1](fine), fine).features)


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("way", ["plain", "autocast", "checkpoint", "twice"])
def test_the_nodes_are_the_plain_layers(device, way, keeps):
    outcomes = []
    for classes in (PLAIN, LEAN):
        net, points = net_of(device, classes, keeps)
        if way == "twice":
            net, points = net.double(), points.double()
        with torch.autocast(device.type, torch.bfloat16, way == "autocast"):
            if way == "checkpoint":
                out = checkpoint(run, net, points, use_reentrant=False)
            else:
                out = run(net, points)
        leaves = [points, *net.parameters()]
        found = torch.autograd.grad(out.float().sin().sum(), leaves, create_graph=way == "twice")
        if way == "twice":
            found = torch.autograd.grad(found[0].square().sum(), leaves)
        outcomes.append((out, found, list(net.buffers())))
    assert "NormedProduct" in out.grad_fn.name()
    torch.testing.assert_close(*outcomes)


def test_only_each_layers_input_and_the_stems_product_are_kept():
    net, points = net_of("cpu", LEAN)
    saved, tables = [], []
    net[0].register_forward_hook(
        lambda layer, _, out: tables.append(weakref.ref(out.grid._own_table(layer.window)))
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        out = run(net, points.detach())
    assert sum(len(shape) == 2 and shape[0] > 8 for shape in saved) == 5
    assert out.grad_fn is not None and tables[0]() is None


@pytest.mark.parametrize("bias", [False, True])
def test_a_bias_or_a_residual_is_not_lost(bias):
    outcomes = []
    for kind in (nn.SubmanifoldConv, Stem):
        torch.manual_seed(0)
        layer = kind(3, 3, bias=bias, norm=nn.BatchNormAct(3))
        grid = nn.VoxelGrid.of(voxelize(torch.randn(50, 3), 0.5))
        x = nn.SparseTensor(torch.randn(len(grid.coords), 3), grid)
        outcomes.append((layer(x, None if bias else x.features).features, list(layer.buffers())))
    torch.testing.assert_close(*outcomes)

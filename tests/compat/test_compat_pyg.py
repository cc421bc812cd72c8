"""The real PyG, with layerzoo in place of pyg-lib."""

import importlib.util

import pytest
import torch
from support.peers import assert_same_with_gradients

from layerzoo import compat, ops
from layerzoo.compat import torch_cluster

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(scope="module")
def pyg():
    if importlib.util.find_spec("pyg_lib"):
        pytest.skip("pyg-lib is installed")
    if not hasattr(torch.jit, "script"):
        pytest.skip("PyG 2.8 can't be imported by a torch without TorchScript")
    module = pytest.importorskip("torch_geometric")
    assert compat.install("pyg_lib") == compat.install("pyg_lib") == ["pyg_lib"]
    return module


def packed(sizes, dimensions, device):
    batch = torch.repeat_interleave(torch.tensor(sizes, device=device))
    return torch.rand(len(batch), dimensions, device=device, requires_grad=True), batch


@pytest.mark.parametrize(("dimensions", "r"), [(3, 0.5), (12, 1.3)])
@pytest.mark.parametrize("is_batched", [False, True])
def test_searches_and_sampling(pyg, device, dimensions, r, is_batched):
    (x, of_x), (y, of_y) = (packed(sizes, dimensions, device) for sizes in ([20, 2, 9], [5, 3]))
    if not is_batched:
        of_x = of_y = None
    for name, *arguments in [
        ("knn", x, y, 3, of_x, of_y),
        ("knn", y, x, 3, of_y, of_x, True),
        ("knn_graph", x, 3, of_x),
        ("radius", x, y, r, of_x, of_y, 4),
        ("radius_graph", x, r, of_x),
        ("radius_graph", x, r, of_x, True, 2),
        ("fps", x, of_x, 0.3, False),
        ("nearest", y, x, of_y, of_x),
    ]:
        found = getattr(pyg.nn, name)(*arguments)
        assert found.numel() and torch.equal(found, getattr(torch_cluster, name)(*arguments)), name


def test_voxel_grid(pyg, device):
    pos = torch.tensor([[0.0, 0], [3, 0], [1, 3], [0, 1], [3, 3]], device=device)
    batch = torch.tensor([0, 0, 0, 1, 1], device=device)
    assert pyg.nn.voxel_grid(pos, 2, batch).tolist() == [0, 1, 2, 4, 7]
    assert pyg.nn.voxel_grid(pos, 2, batch, start=-2, end=5).tolist() == [5, 6, 9, 21, 26]


def test_knn_interpolate(pyg, device):
    (x, of_x), (y, of_y) = (packed(sizes, 3, device) for sizes in ([6, 6], [4, 4]))
    features = torch.randn(12, 2, device=device, requires_grad=True)
    found = pyg.nn.knn_interpolate(features, x, y, of_x, of_y)
    clouds = (rows.unflatten(0, (2, -1)) for rows in (y, x, features))
    assert_same_with_gradients(found, ops.interpolate(*clouds, power=2).flatten(0, 1), features)


def test_dynamic_edge_conv(pyg, device):
    x, batch = packed([9, 5], 16, device)
    layer = pyg.nn.DynamicEdgeConv(torch.nn.Linear(32, 4), 3).to(device)
    far = torch.cdist(x, x).masked_fill(batch[:, None] != batch, torch.inf)
    centres = x[:, None].expand(-1, 3, -1)
    edges = torch.cat([centres, x[far.topk(3, largest=False).indices] - centres], 2)
    assert_same_with_gradients(layer(x, batch), layer.nn(edges).amax(1), x)


def test_the_rest_of_pyg_is_unaffected(pyg):
    assert not pyg.typing.WITH_PYG_LIB and not pyg.typing.WITH_GRACLUS
    edges = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    assert pyg.nn.GATConv(3, 2)(torch.rand(3, 3), edges).shape == (3, 2)
    with pytest.raises(ImportError, match="pyg-lib"):
        pyg.nn.graclus(edges)

import pytest
import torch
from support.peers import assert_one_graph_for_any_size, assert_same_with_gradients

from layerzoo.compat.chamfer import chamfer_3DDist, chamfer_distance


def pair(size, device):
    return [torch.randn(2, n, 3, device=device, requires_grad=True) for n in (size, size + 6)]


def test_chamfer_3d_dist(device):
    a, b = pair(17, device)
    table = (a[:, :, None] - b[:, None]).square().sum(3)
    with torch.autocast(device.type, torch.bfloat16):
        dist1, dist2, idx1, idx2 = chamfer_3DDist()(a, b)
    assert_same_with_gradients(dist1, table.amin(2), a, b)
    assert_same_with_gradients(dist2, table.amin(1), a, b)
    torch.testing.assert_close((idx1, idx2), (table.argmin(2).int(), table.argmin(1).int()))


@pytest.mark.parametrize("squared", [True, False])
@pytest.mark.parametrize(("w1", "w2"), [(1, 1), (0.5, 0.5), (2, 0.25)])
def test_kaolin_chamfer_distance(device, w1, w2, squared):
    a, b = pair(17, device)
    b.data[0, 0] = a.data[0, 3]
    table = (a[:, :, None] - b[:, None]).norm(dim=3) ** (2 if squared else 1)
    expected = w1 * table.amin(2).mean(1) + w2 * table.amin(1).mean(1)
    assert_same_with_gradients(chamfer_distance(a, b, w1, w2, squared), expected, a, b)


@pytest.mark.slow
def test_both_compile(device):
    module = chamfer_3DDist()
    assert_one_graph_for_any_size(
        lambda a, b: (*module(a, b), chamfer_distance(a, b, 2, 1, False)),
        lambda size: pair(size, device),
    )


def test_kaolins_weights_may_be_learned(device):
    a, b = pair(5, device)
    table = (a[:, :, None] - b[:, None]).square().sum(3)
    w1, w2 = (torch.ones((), device=device, requires_grad=True) for _ in range(2))
    expected = w1 * table.amin(2).mean(1) + w2 * table.amin(1).mean(1)
    assert_same_with_gradients(chamfer_distance(a, b, w1, w2), expected, w1, w2)


@pytest.mark.parametrize("w2", [1, 2])
def test_an_empty_cloud_gives_zero_at_any_weights(device, w2):
    assert chamfer_distance(*pair(0, device), 1, w2).tolist() == [0, 0]

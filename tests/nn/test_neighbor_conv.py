import pytest
import torch
from support import ops as check
from support.twins import assert_matches_twin, unsettle

from layerzoo.nn import NeighborConv, NeighborFill


def sample(device, width=8):
    layer = NeighborConv(5, width, 4).to(device).double()
    torch.nn.init.normal_(layer.slopes)
    points, features = (torch.randn(2, 6, c, device=device).double() for c in (3, 5))
    index = torch.randint(-1, 6, (2, 6, 4), device=device)
    index[0, 0] = -1
    return layer, points.requires_grad_(), features.requires_grad_(), index


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("width", [8, 32])
def test_equals_its_definition(device, training, width):
    layer, *inputs = sample(device, width)
    assert_matches_twin(unsettle(layer).train(training), *inputs)


def test_coincident_points_under_autocast(device):
    layer, points, features, index = sample(device)
    points = torch.zeros_like(points, dtype=torch.float32).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        results = check.values_and_gradients(layer.float(), points, features.float(), index)
    assert results[0].dtype == torch.bfloat16
    assert all(result.isfinite().all() for result in results)


@pytest.mark.slow
def test_compiles_with_its_gradients(device):
    layer, *inputs = sample(device)
    check.assert_compiles(layer, *inputs)


def test_a_table_of_another_width_is_refused():
    layer, points, features, index = sample("cpu")
    with pytest.raises(ValueError, match=r"index must have shape \(2, 6, 4\), got \(2, 6, 3\)"):
        layer(points, features, index[:, :, :3])


@pytest.mark.cuda
def test_an_index_below_empty_is_a_device_assertion():
    code = """
        from layerzoo.nn import NeighborConv
        points = torch.rand(1, 4, 3, device="cuda")
        NeighborConv(3, 4, 2).cuda()(points, points, torch.full((1, 4, 2), -2, device="cuda"))
    """
    check.assert_device_assertion(code, "index is out of range")


def test_fill_module():
    x = torch.tensor([[[10.0, 20, 30]]])
    filled = NeighborFill()(x, 2 * x, 3 * x, torch.tensor([[[3, 0]]]))
    assert [result.flatten().tolist() for result in filled] == [[30, 0], [60, 0], [90, 0]]

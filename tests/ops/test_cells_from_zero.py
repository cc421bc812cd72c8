import pytest
import torch

from layerzoo.ops._cells_from_zero import cells_from_zero


@pytest.mark.parametrize("lengths", [[0], [1], [0, 5000, 1, 0, 33, 700]], ids=str)
def test_each_cloud_starts_at_the_corner_of_its_finite_points(device, lengths):
    clouds = [torch.randn(count, 3) * 9 + 40 * (number - 3) for number, count in enumerate(lengths)]
    expected = [torch.empty(0, 3)]
    for cloud in filter(len, clouds):
        cloud[1::7], cloud[2::7] = cloud.new_tensor([[-1e5, torch.nan, 0], [0, -1e5, -torch.inf]])
        cells = (cloud[cloud.isfinite().all(1)] / torch.tensor(0.3)).floor()
        expected.append(cells - cells.amin(0))
    points, offsets = torch.cat(clouds), torch.tensor([0, *lengths]).cumsum(0)
    found = cells_from_zero(points.to(device), 0.3, offsets.to(device)).cpu()
    assert torch.equal(found.isfinite().all(1), points.isfinite().all(1))
    assert torch.equal(found[points.isfinite().all(1)], torch.cat(expected))

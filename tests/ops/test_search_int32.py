from math import inf

import pytest
import torch
from support.search import on_axis

from layerzoo.ops.search_int32 import search_int32
from layerzoo.reference import knn as reference


def test_padding(device):
    query, points = on_axis([4, 50], device), on_axis([0, 5, 4], device)
    assert search_int32(query, points, 2.0, 3, by_index=True)[2].tolist() == [[[1, 2, 1], [0] * 3]]
    _, distance, narrow = search_int32(query[:, :1], points, inf, 4, by_index=False, root=True)
    assert distance.tolist() == [[[0, 1, 4, inf]]] and narrow.tolist() == [[[2, 1, 0, 0]]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("k", [0, 1, 33])
@pytest.mark.parametrize("by_index", [False, True])
def test_matches_the_reference(device, dtype, k, by_index):
    clouds = [torch.randn(2, count, 3, device=device, dtype=dtype) for count in (301, 500)]
    arguments = *clouds, 0.6, k, by_index, not by_index
    found = torch.ops.layerzoo.search_int32(*arguments)
    torch.testing.assert_close(found, reference.search_int32(*arguments))


def test_opcheck(device):
    points = torch.randn(2, 9, 3, device=device)
    torch.library.opcheck(torch.ops.layerzoo.search_int32, (points, points, 1.0, 3, True, True))

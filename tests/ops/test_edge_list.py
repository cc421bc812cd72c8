import pytest
import torch
from hypothesis import example, given, strategies
from support.ops import index_types, sizes

from layerzoo.ops.edge_list import cloud_offsets, edge_list
from layerzoo.reference import edge_list as reference


@given(
    rows=sizes([50, 0, 1, 3000]),
    clouds=sizes([4, 1, 64, 65, 5000]),
    wanted=sizes([0, 2, 70]),
    dtype=index_types,
)
def test_offsets_count_the_rows_of_earlier_clouds(device, rows, clouds, wanted, dtype):
    batch = torch.randint(clouds, (rows,)).sort().values
    expected = [0, *batch.bincount(minlength=wanted).cumsum(0).tolist()]
    offsets, listed = cloud_offsets("batch", batch.to(device, dtype), wanted)
    assert offsets.tolist() == listed == expected
    summary = torch.ops.layerzoo.summarize_batch(batch.to(device), wanted)
    assert torch.equal(summary.cpu(), reference.summarize_batch(batch, wanted))


@pytest.mark.parametrize("batch", [[-1, 0], [-5], [0, 2, 1], [1] * 3000 + [0, 1]])
def test_a_batch_out_of_order_is_refused(device, batch):
    batch = torch.tensor(batch, device=device)
    assert reference.summarize_batch(batch, 3)[-1] == -1
    with pytest.raises(ValueError, match="batch_y must be sorted and not negative"):
        cloud_offsets("batch_y", batch)


def test_worked_example(device):
    index = torch.tensor([[1, -1], [-1, -1], [2, 0]], device=device)
    batch, offsets = torch.tensor([[0, 0, 1], [0, 10, 13]], device=device)
    assert edge_list(index, batch, offsets, False).tolist() == [[0, 2, 2], [1, 12, 10]]


@given(
    shape=strategies.tuples(sizes([33, 0, 1, 1025]), sizes([5, 0, 1, 32])),
    filled=sizes([0.7, 0.0, 0.01, 1.0]),
    has_batch=strategies.booleans(),
    neighbors_first=strategies.booleans(),
)
@example((70_001, 9), 0.7, True, True)
def test_edges_match_the_reference(device, shape, filled, has_batch, neighbors_first):
    index = torch.randint(100, shape).where(torch.rand(shape) < filled, -1).to(device)
    batch = torch.randint(3, shape[:1], device=device) if has_batch else None
    arguments = index, batch, torch.tensor([0, 100, 200], device=device), neighbors_first
    room, count = reference.edge_list(*arguments)
    edges = edge_list(*arguments)
    assert torch.equal(edges, room[: 2 * count].view(2, count))
    assert edges.untyped_storage().nbytes() <= 2 * edges.nbytes

from itertools import accumulate
from math import inf

import pytest
import torch
from hypothesis import given, strategies
from support.search import assert_methods_match_reference, on_axis, slot_counts

from layerzoo.ops.search_packed import search_packed

counts = strategies.sampled_from([40, 0, 1, 32, 1100])


@given(
    sizes=strategies.lists(
        strategies.tuples(counts.map(lambda n: n % 100), counts), min_size=1, max_size=5
    ),
    unused_rows=strategies.sampled_from([0, 35]),
    radius=strategies.sampled_from([inf, 0.5]),
    k=slot_counts,
    flags=strategies.tuples(strategies.booleans(), strategies.booleans()),
    is_self_search=strategies.booleans(),
)
def test_every_method_matches_the_reference(
    device, sizes, unused_rows, radius, k, flags, is_self_search
):
    def packed(lengths):
        offsets = torch.tensor(list(accumulate(lengths, initial=unused_rows)), device=device)
        return torch.randn(sum(lengths) + 2 * unused_rows, 3, device=device), offsets

    query, query_offsets = packed([queries for queries, _ in sizes])
    points, offsets = (query, query_offsets) if is_self_search else packed([n for _, n in sizes])
    longest = int(offsets.diff().max()) + unused_rows
    arguments = (query, points, query_offsets, offsets, longest, radius, k, *flags)
    assert_methods_match_reference("search_packed", *arguments)


def test_indices_are_local_to_their_cloud(device):
    points = on_axis([0, 1, 0, 5, 4], device)[0]
    offsets = torch.tensor([0, 2, 2, 5], device=device)
    index, _ = search_packed(points, points, offsets, offsets, 2, max_length=3, exclude_self=True)
    assert index.tolist() == [[1, -1], [0, -1], [2, 1], [2, 0], [1, 0]]


@pytest.mark.parametrize("offsets", [[0, 5], [3, 2], [-1, 2], [0, 4]])
def test_bad_offsets(offsets):
    points = torch.zeros(4, 3)
    with pytest.raises(ValueError, match="must be between"):
        search_packed(points, points, torch.tensor([0, 4]), torch.tensor(offsets), 1, max_length=3)

"""Searching and sampling for graph libraries, whose sorted batch vector gives each row's cloud.

The results have lengths that depend on the data, so both wait for the device.
"""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._registry import define
from layerzoo.reference import batch_vector as reference


def fake_edges(first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(2, torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def fake_samples(first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


# (2, E): a row of y above each row of x that it finds, or below it with `neighbors_first`.
search_edges = define(
    "search_edges(Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y, int most_clouds, "
    "float radius, int k, bool by_index, bool exclude_self, bool neighbors_first) -> Tensor",
    library="graph_search",
    reference=reference.search_edges,
    fake=fake_edges,
)

# The rows of ceil(ratio * n) farthest-point samples of each cloud. `offsets` replace `batch` and
# `ratios` replace `ratio`; both are on the CPU. A `batch_size` or `seed` of -1 is none, and without
# a seed each cloud starts at its first row.
sample_by_ratio = define(
    "sample_by_ratio(Tensor points, Tensor? batch, int batch_size, Tensor? offsets, float ratio, "
    "Tensor? ratios, int seed) -> Tensor",
    library="ratio_sample",
    reference=reference.sample_by_ratio,
    fake=fake_samples,
)

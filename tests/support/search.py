"""Clouds, and ways to run and judge a neighbour search."""

import torch
from hypothesis import strategies

from layerzoo.reference import knn as reference

METHODS = ["scan", "tree"]
UNFRIENDLY = [
    "equal",
    "duplicates",
    "lattice",
    "plane",
    "line",
    "outlier",
    "two clusters",
    "sorted",
    "far queries",
    "mostly missing",
]


def on_axis(values, device, dtype=torch.float32):
    """One cloud whose points lie on the x axis."""
    points = torch.zeros(1, len(values), 3, dtype=dtype, device=device)
    points[0, :, 0] = torch.tensor(values, dtype=dtype)
    return points


def unfriendly_clouds(kind, count, device):
    """A cloud of queries and the cloud to search."""
    points = torch.rand(1, count, 3, device=device)
    if kind == "equal":
        points[:] = 0.5
    elif kind == "duplicates":
        points[:, count // 2 :] = points[:, : count - count // 2]
    elif kind == "lattice":
        points = (points * 8).round()
    elif kind == "plane":
        points[..., 2] = 0.5
    elif kind == "line":
        points[..., 1:] = 0.5
    elif kind == "outlier":
        points[:, count // 3] = 1e6
    elif kind == "two clusters":
        points[:, ::2] += 1e4
    elif kind == "sorted":
        points = points[:, points[0, :, 0].argsort()]
    elif kind == "far queries":
        return torch.randn_like(points) * torch.logspace(1, 8, count, device=device)[
            :, None
        ], points
    elif kind == "mostly missing":
        points[points > 0.4] = torch.nan
    return points, points


@strategies.composite
def searches(draw):
    """Queries, points and their lengths, with ties, NaN and inf, and sizes around every block."""
    generator = torch.Generator().manual_seed(draw(strategies.integers(0, 1000)))
    clouds = draw(strategies.sampled_from([2, 1, 3, 0]))
    dimensions = draw(strategies.sampled_from([3, 3, 3, 1, 2, 4, 8]))
    dtype = draw(strategies.sampled_from([torch.float32, torch.float32, torch.float64]))
    has_ties, has_gaps = draw(strategies.booleans()), draw(strategies.booleans())

    def cloud(counts):
        count = draw(strategies.sampled_from(counts))
        points = torch.randn(clouds, count, dimensions, dtype=dtype, generator=generator)
        points = (points * 2).round() / 2 if has_ties else points
        if has_gaps:
            for value in (torch.nan, torch.inf, -torch.inf):
                points[torch.rand(points.shape, generator=generator) < 0.01] = value
        lengths = torch.randint(count + 1, (clouds,), generator=generator)
        return points, draw(strategies.sampled_from([None, lengths, lengths.int()]))

    points, lengths = cloud([129, 513, 1025, 2100, 65, 33, 32, 5, 1, 0])
    is_self_search = points.shape[1] < 1000 and draw(strategies.booleans())
    query, query_lengths = (points, lengths) if is_self_search else cloud([37, 5, 1, 0])
    return query, points, query_lengths, lengths


# Around the lanes of a warp, and past the CPU's sorted list.
slot_counts = strategies.sampled_from([16, 1, 3, 5, 20, 31, 32, 33, 70, 130, 0])


def moved(device, *tensors):
    """Tensors that are one stay one."""
    copies = {id(tensor): tensor if tensor is None else tensor.to(device) for tensor in tensors}
    return [copies[id(tensor)] for tensor in tensors]


def assert_identical(actual, expected):
    torch.testing.assert_close(tuple(actual), tuple(expected), rtol=0, atol=0, check_device=False)


def assert_methods_match_reference(name, *arguments):
    expected = getattr(reference, name)(*arguments)
    for method in METHODS:
        assert_identical(getattr(torch.ops.layerzoo, name)(*arguments, method), expected)

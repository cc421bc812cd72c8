"""What other libraries document, as loops over single points: the oracle of layerzoo.compat."""

import torch

from support.ops import values_and_gradients


def lattice(*shape, device="cpu"):
    """Coordinates whose distances are exact and often tie, so that every rule for ties shows."""
    return (torch.randint(-8, 9, shape) / 8).to(device)


def distances(point, cloud, norm=2):
    return (cloud - point).abs().pow(norm).sum(-1).tolist()


def nearest(point, cloud, k, norm=2):
    found = distances(point, cloud, norm)
    return sorted(range(len(found)), key=found.__getitem__)[:k]


def inside(point, cloud, radius):
    return [i for i, distance in enumerate(distances(point, cloud)) if distance < radius**2]


def farthest(cloud, count, start=0):
    chosen, gaps = [], [float("inf")] * len(cloud)
    while len(chosen) < min(count, len(cloud)):
        rest = [i for i in range(len(cloud)) if i not in chosen]
        chosen.append(max(rest, key=gaps.__getitem__) if chosen else start)
        gaps = list(map(min, gaps, distances(cloud[chosen[-1]], cloud)))
    return chosen


def padded(values, length, filler):
    return (values + [filler] * length)[:length]


def assert_same_with_gradients(actual, expected, *inputs, atol=1e-5):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=1e-5)
    upstream = torch.randn_like(expected)
    options = {"retain_graph": True, "materialize_grads": True}
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, upstream, **options),
        torch.autograd.grad(expected, inputs, upstream, **options),
        atol=atol,
        rtol=1e-4,
    )


def assert_one_graph_for_any_size(function, make_inputs):
    """`make_inputs(n)` has n points a cloud. A second size must not compile again."""
    torch.compiler.reset()
    backend = "inductor" if make_inputs(37)[0].is_cuda else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for size, stance in ((37, "default"), (53, "fail_on_recompile")):
        inputs = make_inputs(size)
        with torch.compiler.set_stance(stance):
            actual = values_and_gradients(compiled, *inputs)
        expected = values_and_gradients(function, *inputs)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

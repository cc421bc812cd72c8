"""Packed batches and lengths: a cloud's result is its own, and padding enters no statistic."""

import copy
import itertools

import pytest
import torch
from support.twins import assert_near, composed, unsettle
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from layerzoo import models, nn, ops

LOCAL_LAYERS = [nn.NeighborConv, nn.EdgeConv, nn.NeighborPool, nn.CupyPool]
SMALL = {
    models.Stack: {"widths": (8, 8), "embedding": 8, "k": 5},
    models.DGCNN: {"widths": (8, 12, 8), "embedding": 8, "k": 5},
    models.PointNet2: {
        "widths": ((8, 8), (8, 8)),
        "global_widths": (8, 8),
        "radii": (0.4, 0.8),
        "k": (6, 4),
    },
    models.PointNeXt: {"width": 4, "strides": (2, 1, 3), "radius": 0.4, "k": 6},
}
each_model = pytest.mark.parametrize("model_class", SMALL)
TASKS = ["classification", "segmentation", "reconstruction"]


def clouds_of(sizes, device):
    """Each cloud's points and two features, side by side."""
    return [torch.rand(size, 5, dtype=torch.float64, device=device) for size in sizes]


def packed(clouds):
    rows, sizes = torch.cat(clouds), itertools.accumulate(map(len, clouds), initial=0)
    return rows.split([3, 2], dim=-1), torch.tensor(list(sizes), device=rows.device)


def padded(clouds, spare=0):
    rows = pad_sequence(clouds, batch_first=True, padding_value=torch.nan)
    rows = torch.nn.functional.pad(rows, (0, 0, 0, spare), value=torch.nan)
    return rows.split([3, 2], dim=-1), torch.tensor(list(map(len, clouds)), device=rows.device)


def small(model_class, task, device):
    options = {"in_features": 2, "task": task, "num_points": 6, "dropout": 0.0}
    return unsettle(model_class(3, **options, **SMALL[model_class])).to(device, torch.float64)


def learnt(module, call):
    """The result, and what one step makes of a copy of the module."""
    module = copy.deepcopy(module)
    result = call(module)
    result.sin().sum().backward()
    gradients = {name: parameter.grad for name, parameter in module.named_parameters()}
    return {"result": result.detach(), **gradients, **dict(module.named_buffers())}


@each_model
@pytest.mark.parametrize("task", TASKS)
def test_in_eval_mode_a_cloud_gets_its_own_result(device, model_class, task):
    model, clouds = small(model_class, task, device).eval(), clouds_of([23, 1, 0, 70, 4], device)
    inputs, offsets = packed(clouds)
    rows = model(*inputs, offsets=offsets.int())
    inputs, lengths = padded(clouds)
    batch = model(*inputs, lengths=lengths)
    assert batch.isfinite().all()
    for number, cloud in enumerate(clouds):
        size, start = len(cloud), offsets[number]
        if size == 0:
            continue
        alone = model(*cloud[None].split([3, 2], dim=-1))
        assert_close(model(*cloud.split([3, 2], dim=-1)), alone[0] if task == TASKS[1] else alone)
        if task == "segmentation":
            assert_close((rows[start : start + size], batch[number, :size]), (alone[0], alone[0]))
            assert not batch[number, size:].any()
        else:
            assert_close((rows[number], batch[number]), (alone[0], alone[0]))


@each_model
@pytest.mark.parametrize("task", TASKS[:2])
def test_training_is_the_same_in_every_layout(device, model_class, task):
    model, clouds = small(model_class, task, device), clouds_of([19] * 4, device)
    shape = (76, 3) if task == "segmentation" else (4, 3)
    expected = learnt(model, lambda m: m(*padded(clouds)[0]).view(shape))
    inputs, offsets = packed(clouds)
    assert_near(learnt(model, lambda m: m(*inputs, offsets=offsets)), expected, 1e-8)
    inputs, lengths = padded(clouds, spare=5)
    found = learnt(model, lambda m: m(*inputs, lengths=lengths)[:, :19].reshape(shape))
    assert_near(found, expected, 1e-8)


@pytest.mark.parametrize("layer_class", LOCAL_LAYERS)
@pytest.mark.parametrize("marked_by", ["lengths", "index"])
def test_a_local_layer_trains_as_without_the_padding(device, layer_class, marked_by):
    layer = unsettle(layer_class(2, 8, 4)).to(device, torch.float64)
    clouds = clouds_of([9, 0, 30, 3], device)
    (points, features), offsets = packed(clouds)
    rows = ops.knn(points, points, 4, offsets=offsets).index
    expected = learnt(layer, lambda m: m(points, features, rows))

    inputs, lengths = padded(clouds)
    index = ops.knn(inputs[0], inputs[0], 4, query_lengths=lengths, lengths=lengths).index
    real, options = index[..., 0] >= 0, {}
    if marked_by == "lengths":
        index, options = index.where(index >= 0, 29), {"lengths": lengths}
        assert not copy.deepcopy(layer)(*inputs, index, **options)[~real].any()
    elif layer_class is nn.EdgeConv:  # NaN would reach its weight's gradient, times 0.
        inputs = [x.nan_to_num(1e6) for x in inputs]
    assert_near(learnt(layer, lambda m: m(*inputs, index, **options)[real]), expected, 1e-9)
    with composed():
        assert_near(learnt(layer, lambda m: m(*inputs, index, **options)[real]), expected, 1e-9)


@pytest.mark.parametrize("options", [{"stride": 3, "radius": 0.5, "residual": True}, {}], ids=str)
def test_stages_take_lengths_as_they_take_offsets(device, options):
    class Hourglass(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.SetAbstraction(2, [8, 8], **options)
            self.up = nn.FeaturePropagation(8, 2, [8])

        def forward(self, inputs, name, bounds):
            *coarse, coarse_bounds = self.down(*inputs, **{name: bounds})
            seen[name] = coarse_bounds.tolist(), coarse[0]
            return self.up(*inputs, *coarse, **{name: bounds, f"coarse_{name}": coarse_bounds})

    network, seen = unsettle(Hourglass()).to(device, torch.float64), {}
    clouds = clouds_of([10, 0, 30, 3], device)
    inputs, offsets = packed(clouds)
    expected = learnt(network, lambda m: m(inputs, "offsets", offsets))
    inputs, lengths = padded(clouds)
    real = inputs[0][..., 0].isfinite()
    assert_near(learnt(network, lambda m: m(inputs, "lengths", lengths)[real]), expected, 1e-9)
    counts = [4, 0, 10, 1] if options else [1] * 4
    assert seen["lengths"][0] == counts
    assert seen["offsets"][0] == list(itertools.accumulate(counts, initial=0))
    assert_close(pad_sequence(seen["offsets"][1].split(counts), True), seen["lengths"][1])


def test_mistakes_are_named():
    model, clouds = small(models.PointNet2, TASKS[0], "cpu"), clouds_of([5, 9], "cpu")
    (rows, offsets), (batch, lengths) = packed(clouds), padded(clouds)
    for message, inputs, options in [
        ("lengths go with padded points", rows, {"lengths": lengths}),
        ("offsets go with packed points", batch, {"offsets": offsets}),
        ("lengths must be between 0 and 9, got 10", batch, {"lengths": lengths + 1}),
        (r"lengths must have shape \(2,\)", batch, {"lengths": offsets}),
        ("offsets must", rows, {"offsets": offsets.flip(0)}),
        ("offsets must", rows, {"offsets": offsets[:2]}),
        (r"features must have shape \(14, 2\)", rows[:1], {"offsets": offsets}),
    ]:
        with pytest.raises(ValueError, match=message):
            model(*inputs, **options)


@pytest.mark.parametrize("options", [{"stride": 3, "radius": 0.5}, {}], ids=str)
def test_a_packed_stage_gives_its_points_their_gradient(device, options):
    stage = unsettle(nn.SetAbstraction(2, [8, 8], **options)).to(device, torch.float64)
    clouds = [cloud.requires_grad_() for cloud in clouds_of([12, 12], device)]
    inputs, offsets = packed(clouds)
    results = stage(*inputs, offsets=offsets)[1], stage(*padded(clouds)[0])[1]
    found, expected = (torch.autograd.grad(result.sin().sum(), clouds) for result in results)
    assert expected[0][:, :3].any()
    assert_close(found, expected)

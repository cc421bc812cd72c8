import pytest
import torch
from support.peers import (
    assert_one_graph_for_any_size,
    assert_same_with_gradients,
    farthest,
    inside,
    lattice,
    nearest,
    padded,
)
from torch.nn import functional

from layerzoo.compat.pointnet2_ops import pointnet2_modules as modules
from layerzoo.compat.pointnet2_ops import pointnet2_utils as utils


def as_int32(rows, like):
    return torch.tensor(rows, dtype=torch.int32, device=like.device)


def plain_sample(xyz, count):
    return as_int32([padded(farthest(cloud, count), count, 0) for cloud in xyz.cpu()], xyz)


def plain_ball(radius, slots, xyz, centres):
    def ball(centre, cloud):
        hits = inside(centre, cloud, radius) or [0]
        return padded(hits, slots, hits[0])

    pairs = zip(centres.cpu(), xyz.cpu(), strict=True)
    return as_int32([[ball(centre, cloud) for centre in own] for own, cloud in pairs], xyz)


def plain_three(unknown, known):
    pairs = zip(unknown.cpu(), known.cpu(), strict=True)
    idx = as_int32([[nearest(point, cloud, 3) for point in own] for own, cloud in pairs], known)
    offsets = plain_group(known.mT, idx) - unknown.mT.unsqueeze(3)
    return offsets.norm(dim=1).detach(), idx


def plain_group(features, idx):
    return torch.stack([own[:, rows.long()] for own, rows in zip(features, idx, strict=True)])


def plain_query_and_group(radius, slots, xyz, centres, features):
    idx = plain_ball(radius, slots, xyz, centres)
    offsets = plain_group(xyz.mT, idx) - centres.mT.unsqueeze(3)
    return torch.cat([offsets, plain_group(features, idx)], dim=1)


def old_weights(prefix, widths, bn, device):
    """A shared MLP as pointnet2_ops stores it, and a function that applies it in eval mode."""
    state, layers = {}, []
    for i in range(len(widths) - 1):
        at, width = i * (3 if bn else 2), widths[i + 1]
        weight = state[f"{prefix}.{at}.weight"] = torch.randn(width, widths[i], 1, 1, device=device)
        mean, variance, scale, bias = torch.rand(4, width, device=device) + 0.5
        if bn:
            norm = {"running_mean": mean, "running_var": variance, "weight": scale, "bias": bias}
            norm["num_batches_tracked"] = torch.tensor(7)
            state |= {f"{prefix}.{at + 1}.{name}": value for name, value in norm.items()}
        else:
            state[f"{prefix}.{at}.bias"] = bias
        layers.append([value.double() for value in (weight, mean, variance, scale, bias)])

    def apply(values):
        for weight, *norm in layers:
            values = functional.conv2d(values, weight, None if bn else norm[3])
            values = (functional.batch_norm(values, *norm) if bn else values).relu()
        return values

    return state, apply


@pytest.mark.parametrize("count", [12, 45])
def test_furthest_point_sample(device, count):
    xyz = lattice(2, 40, 3, device=device)
    torch.testing.assert_close(utils.furthest_point_sample(xyz, count), plain_sample(xyz, count))


def test_a_point_at_the_origin_can_be_sampled(device):
    xyz = torch.tensor([[[5.0, 0, 0], [4, 0, 0], [0, 0, 0]]], device=device)
    assert utils.furthest_point_sample(xyz, 2).tolist() == [[0, 2]]


def test_ball_query_repeats_the_first_hit(device):
    xyz, centres = lattice(2, 60, 3, device=device), lattice(2, 20, 3, device=device)
    centres[:, 0] = 9
    idx = utils.ball_query(0.625, 5, xyz.requires_grad_(), centres)
    torch.testing.assert_close(idx, plain_ball(0.625, 5, xyz, centres))
    assert {len(row.unique()) for row in idx.flatten(0, 1)} >= {1, 3, 5}


def test_gather_and_group_give_fresh_channel_first_tensors(device):
    features = torch.randn(2, 5, 30, device=device, requires_grad=True)
    idx = torch.randint(30, (2, 7, 4), dtype=torch.int32, device=device)
    for function, rows in ((utils.grouping_operation, idx), (utils.gather_operation, idx[:, :, 0])):
        result = function(features, rows)
        assert result.is_contiguous()
        result *= 2
        assert_same_with_gradients(result, 2 * plain_group(features, rows), features)


def test_three_nn(device):
    unknown, known = lattice(2, 20, 3, device=device), lattice(2, 30, 3, device=device)
    distance, idx = utils.three_nn(unknown.requires_grad_(), known)
    torch.testing.assert_close((distance, idx), plain_three(unknown, known))
    assert not distance.requires_grad
    distance, idx = utils.three_nn(unknown, known[:, :2])
    assert distance[..., 2].isinf().all() and distance[..., :2].isfinite().all()
    assert not idx[..., 2].any()


def test_three_interpolate_has_a_gradient_for_its_weights(device):
    features = torch.randn(2, 5, 30, device=device, requires_grad=True)
    idx = torch.randint(30, (2, 9, 3), dtype=torch.int32, device=device)
    weight = torch.rand(2, 9, 3, device=device, requires_grad=True)
    result = utils.three_interpolate(features, idx, weight)
    expected = (plain_group(features, idx) * weight.unsqueeze(1)).sum(3)
    assert result.is_contiguous()
    assert_same_with_gradients(result, expected, features, weight)


def test_groupers(device):
    xyz, centres = (lattice(2, n, 3, device=device).requires_grad_() for n in (40, 6))
    features = torch.randn(2, 4, 40, device=device, requires_grad=True)
    balls = plain_query_and_group(0.75, 5, xyz, centres, features)
    whole = torch.cat([xyz.mT, features], dim=1).unsqueeze(2)
    for grouper, given, expected in [
        (utils.QueryAndGroup(0.75, 5), features, balls),
        (utils.QueryAndGroup(0.75, 5), None, balls[:, :3]),
        (utils.QueryAndGroup(0.75, 5, use_xyz=False), features, balls[:, 3:]),
        (utils.GroupAll(), features, whole),
        (utils.GroupAll(use_xyz=False), features, whole[:, 3:]),
        (utils.GroupAll(use_xyz=False), None, whole[:, :3]),
    ]:
        assert_same_with_gradients(grouper(xyz, centres, given), expected, xyz, centres, features)
    with pytest.raises(ValueError, match="features are needed"):
        utils.QueryAndGroup(0.75, 5, use_xyz=False)(xyz, centres)


@pytest.mark.parametrize("bn", [True, False])
def test_set_abstraction_loads_old_weights(device, bn):
    xyz = lattice(2, 40, 3, device=device).double().requires_grad_()
    features = torch.randn(2, 4, 40, device=device).double().requires_grad_()
    small, apply_small = old_weights("mlps.0", [7, 8, 6], bn, device)
    large, apply_large = old_weights("mlps.1", [7, 5], bn, device)
    widths = [[4, 8, 6], [4, 5]]
    module = modules.PointnetSAModuleMSG(9, [0.5, 1.0], [3, 8], widths, bn=bn)
    module.to(device).double().eval().load_state_dict(small | large)
    assert widths == [[4, 8, 6], [4, 5]]

    centres = plain_group(xyz.mT, plain_sample(xyz, 9)).mT
    scales = [
        apply_small(plain_query_and_group(0.5, 3, xyz, centres, features)),
        apply_large(plain_query_and_group(1.0, 8, xyz, centres, features)),
    ]
    new_xyz, pooled = module(xyz, features)
    assert_same_with_gradients(new_xyz, centres, xyz)
    assert_same_with_gradients(pooled, torch.cat([s.amax(3) for s in scales], 1), xyz, features)

    module = modules.PointnetSAModule(mlp=[4, 8, 6], bn=bn)
    module.to(device).double().eval().load_state_dict(small)
    new_xyz, pooled = module(xyz, features)
    whole = torch.cat([xyz.mT, features], dim=1).unsqueeze(2)
    assert new_xyz is None
    assert_same_with_gradients(pooled, apply_small(whole).amax(3), xyz, features)


def test_feature_propagation_loads_old_weights(device):
    unknown = lattice(2, 20, 3, device=device).double()
    known = unknown[:, :7]
    skip = torch.randn(2, 2, 20, device=device).double().requires_grad_()
    coarse = torch.randn(2, 4, 7, device=device).double().requires_grad_()
    state, apply = old_weights("mlp", [6, 8, 5], True, device)
    module = modules.PointnetFPModule([6, 8, 5])
    module.to(device).double().eval().load_state_dict(state)

    distance, idx = plain_three(unknown, known)
    weight = functional.normalize(1 / (distance + 1e-8), p=1, dim=2)
    spread = (plain_group(coarse, idx) * weight.unsqueeze(1)).sum(3)
    expected = apply(torch.cat([spread, skip], dim=1).unsqueeze(3)).squeeze(3)
    assert_same_with_gradients(module(unknown, known, skip, coarse), expected, skip, coarse)

    single = torch.randn(2, 6, 1, device=device).double()
    expected = apply(single.unsqueeze(3)).squeeze(3).expand(2, 5, 20)
    torch.testing.assert_close(module(unknown, None, None, single), expected)


def network(device):
    down = modules.PointnetSAModule([4, 8], npoint=9, radius=0.75, nsample=5, bn=False).to(device)
    up = modules.PointnetFPModule([12, 6], bn=False).to(device)

    def forward(xyz, features):
        centres, pooled = down(xyz, features)
        return centres, up(xyz, centres, features, pooled)

    def make_inputs(size):
        features = torch.randn(2, 4, size, device=device, requires_grad=True)
        return lattice(2, size, 3, device=device), features

    return forward, make_inputs


@pytest.mark.slow
def test_a_network_compiles(device):
    with torch.backends.cudnn.flags(enabled=False):  # Its TF32 would hide small differences.
        assert_one_graph_for_any_size(*network(device))


def test_a_network_runs_under_autocast(device):
    forward, make_inputs = network(device)
    xyz, features = make_inputs(40)
    xyz = xyz + 100.001  # bfloat16 would merge these points.
    centres, expected = forward(xyz, features)
    with torch.autocast(device.type, torch.bfloat16):
        same_centres, result = forward(xyz, features)
    torch.testing.assert_close(same_centres, centres, rtol=0, atol=0)
    torch.testing.assert_close(result, expected.bfloat16(), rtol=0.03, atol=0.03)
    assert torch.autograd.grad(result.sum(), features)[0].isfinite().all()


def test_feature_propagation_in_half_precision(device):
    module = modules.PointnetFPModule([4, 8], bn=False).to(device, torch.bfloat16)
    fine, coarse, features = (
        torch.rand(shape, device=device).bfloat16() for shape in [(2, 9, 3), (2, 5, 3), (2, 4, 5)]
    )
    found = module(fine, coarse, None, features)
    expected = module.float()(fine.float(), coarse.float(), None, features.float())
    torch.testing.assert_close(found, expected.bfloat16(), rtol=0, atol=2**-6)


def test_features_of_another_cloud_and_missing_weights_are_refused():
    xyz, features = torch.rand(2, 5, 3), torch.rand(2, 4, 20)
    with pytest.raises(ValueError, match=r"features must have shape \(2, C, 5\)"):
        utils.QueryAndGroup(0.5, 4, use_xyz=False)(xyz, xyz, features)
    with pytest.raises(ValueError, match=r"known_feats must have shape \(2, C, 5\)"):
        modules.PointnetFPModule([4, 8])(xyz, xyz, None, features)
    with pytest.raises(TypeError, match="weight must be a tensor"):
        utils.three_interpolate(features, utils.three_nn(xyz, xyz)[1], None)

import datetime
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.scene_networks import NARROW, packed_batch, without_randomness
from torch.testing import assert_close

from layerzoo.models import LitePT, PointTransformerV3, SpUNet
from layerzoo.nn import CrossEntropyLovaszLoss

names = pytest.mark.parametrize("name", NARROW)


def evaluating(name, device="cpu", **options):
    model = NARROW[name](**options).to(device, torch.float64)
    with torch.no_grad():
        for weight in model.parameters():  # so that far voxels count
            weight.normal_(std=0.3)
    return model.eval()


@names
@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_a_cloud_gets_the_same_logits_alone_packed_padded_or_moved(device, name, task):
    model = evaluating(name, device, task=task)
    points, features, offsets = packed_batch([150, 0, 1, 40, 40], device)
    packed = model(points, features, offsets=offsets)
    alone = [model(points[a:b] - 64, features[a:b]) for a, b in pairwise(offsets.tolist())]
    assert packed.shape == (231 if task == "segmentation" else 5, 3)
    assert_close(packed, torch.cat(alone))
    padded = model(points[-80:].view(2, 40, 3), features[-80:].view(2, 40, 2))
    assert_close(padded, torch.stack(alone[-2:]).squeeze(1))


@names
def test_a_voxel_is_its_first_point_and_a_bad_point_is_left_out(device, name):
    model = evaluating(name, device)
    points, features, _ = packed_batch([100], device)
    expected = model(points, features)
    extra = torch.cat([points[:5], points.new_tensor([[-99, torch.nan, 0], [0, 0, -torch.inf]])])
    found = model(torch.cat([points, extra]), torch.cat([features, features[-7:]]))
    assert_close(found, torch.cat([expected, expected[:5], expected.new_zeros(2, 3)]))


@names
def test_gradients_match_finite_differences(device, name):
    model = without_randomness(name).to(device, torch.float64)
    batch, weights = packed_batch([70, 0, 20], device), list(model.parameters())
    gradients = torch.autograd.grad(model(*batch).sin().sum(), weights)
    steps = [1e-8 * torch.randn_like(weight) for weight in weights]
    with torch.no_grad():
        torch._foreach_add_(weights, steps)
        above = model(*batch).sin().sum()
        torch._foreach_add_(weights, steps, alpha=-2)
        change = (above - model(*batch).sin().sum()) / 2
    expected = sum((gradient * step).sum() for gradient, step in zip(gradients, steps, strict=True))
    assert_close(change, expected, rtol=1e-4, atol=0)


@names
@pytest.mark.parametrize("point_width", [0, 8])
def test_training_repeats_from_a_seed_under_autocast(device, deterministic, name, point_width):
    model = NARROW[name](point_width=point_width).to(device)
    points, features, offsets = packed_batch([300, 1], device)
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        with torch.autocast(device.type, torch.bfloat16):
            logits = model(points, features.float(), offsets)
        runs.append(torch.autograd.grad(logits.float().sin().sum(), list(model.parameters())))
    assert logits.dtype == torch.bfloat16
    assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ptv3", "litept"])
@pytest.mark.parametrize("only", [{"drop_path": 0}, {"shuffle_orders": False}])
def test_orders_and_paths_are_drawn_in_training_alone(name, only):
    model, batch = NARROW[name](**only).double(), packed_batch([200])
    assert len({model(*batch).sum().item() for _ in range(3)}) > 1
    assert torch.equal(model.eval()(*batch), model(*batch))


def test_drop_rates_are_the_authors():
    with torch.device("meta"):
        model = PointTransformerV3()
    encoder, decoder = (
        [block.transformer.drop for stage in part.blocks for block in stage]
        for part in (model.encoder, model.head)
    )
    assert encoder == pytest.approx([0.3 * step / 13 for step in range(14)])
    assert decoder == pytest.approx([0.3 * step / 7 for step in (1, 0, 3, 2, 5, 4, 7, 6)])


@names
def test_a_batch_without_labels_or_points_trains_to_nothing(device, name):
    model, loss = NARROW[name]().to(device, torch.float64), CrossEntropyLovaszLoss()
    for count in (50, 1, 0):
        labels = torch.full((count,), -100, device=device)
        value = loss(model(*packed_batch([count], device)), labels)
        assert value == 0
        assert not any(g.any() for g in torch.autograd.grad(value, list(model.parameters())))


def test_without_features_the_first_layer_sees_the_points():
    bare, fed = (evaluating("spunet", in_features=count) for count in (0, 3))
    fed.load_state_dict(bare.state_dict())
    points = packed_batch([30])[0].double()
    assert torch.equal(bare(points), fed(points, points))


@pytest.mark.parametrize(("axes", "columns"), [(True, [0, 1, 2]), ("y", [1])])
@pytest.mark.parametrize("count", [0, 2])
def test_the_first_layer_sees_the_chosen_coordinates_before_the_features(axes, columns, count):
    shown = evaluating("spunet", in_features=count, xyz_features=axes)
    fed = evaluating("spunet", in_features=count + len(columns))
    fed.load_state_dict(shown.state_dict())
    points, features, _ = packed_batch([30])
    points, features = points.double(), features[:, :count]
    joined = torch.cat([points[:, columns], features], dim=1)
    assert torch.equal(shown(points, features), fed(points, joined))
    with pytest.raises(ValueError, match="xyz_features must be one of"):
        NARROW["spunet"](xyz_features="up")


def test_bad_input_is_named():
    model, (points, features, offsets) = NARROW["spunet"]().double(), packed_batch([20])
    for arguments, error, message in [
        ((points,), ValueError, r"features must have shape \(20, 2\), got None"),
        ((points, features[1:]), ValueError, r"features must have shape \(20, 2\)"),
        ((points, features.float()), TypeError, "features must be torch.float64"),
        ((points[None], features[None], offsets), ValueError, r"points must have shape \(P, 3\)"),
        ((points, features, offsets[1:]), ValueError, "offsets"),
        ((points, features, offsets // 2), ValueError, "offsets"),
        ((points * 1e7, features), ValueError, "voxel_size"),
    ]:
        with pytest.raises(error, match=message):
            model(*arguments)
    for network, options, message in [
        (SpUNet, {"depths": [2]}, "depths must hold 4 entries to fit widths"),
        (SpUNet, {"task": "reconstruction"}, "task must be one of"),
        (SpUNet, {"point_width": -1}, "point_width must be"),
        (SpUNet, {"in_features": 2, "late_features": 3}, "is 3, but there are 2 features"),
        (SpUNet, {"in_features": 2, "late_features": 1}, "late_features needs a point_width"),
        (
            LitePT,
            {"in_features": 2, "late_features": 1, "point_width": 6, "task": "classification"},
            "and the task segmentation",
        ),
        (SpUNet, {"voxel_size": 0}, "voxel_size must be above 0"),
        (PointTransformerV3, {"head_channels": 18}, "head_channels must divide 32 channels"),
        (LitePT, {"head_channels": 4}, "head_channels must be a multiple of 6"),
        (LitePT, {"drop_path": 1}, "drop_path must be below 1"),
    ]:
        with pytest.raises(ValueError, match=message), torch.device("meta"):
            network(**options)


def compare_on_rank(rank, store, device):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    for name in NARROW:
        torch.manual_seed(0)
        model = without_randomness(name).to(device, torch.float64)
        points, features, offsets = packed_batch([1, 200, 60], device)
        labels = torch.randint(3, (261,)).to(device)
        loss = F.cross_entropy(model(points, features, offsets), labels)
        expected = torch.autograd.grad(loss, list(model.parameters()))

        model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
        rows, offsets = [(slice(1), offsets[:2]), (slice(1, None), offsets[1:] - 1)][rank]
        logits = model(points[rows], features[rows], offsets)
        (F.cross_entropy(logits, labels[rows], reduction="sum") / 261).backward()
        found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
        dist.all_reduce(found)
        assert_close(found, torch.cat([gradient.flatten() for gradient in expected]))
    dist.destroy_process_group()


@pytest.mark.slow
def test_uneven_ranks_have_the_gradients_of_one(device, tmp_path):
    torch.multiprocessing.spawn(compare_on_rank, ((tmp_path / "store").as_uri(), device), nprocs=2)


@names
@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_a_point_branch_treats_clouds_apart_and_points_in_any_order(device, name, task):
    model = evaluating(name, device, task=task, point_width=6)
    points, features, offsets = packed_batch([150, 0, 1, 40], device)
    packed = model(points, features, offsets=offsets)
    clouds = [(points[a:b].flip(0), features[a:b].flip(0)) for a, b in pairwise(offsets.tolist())]
    assert_close(packed, torch.cat([model(*cloud).flip(0) for cloud in clouds]))


def test_a_point_branch_tells_the_points_of_a_voxel_apart(device):
    model = evaluating("spunet", device, point_width=16)
    points = torch.tensor([[0.1, 0.1, 0.1], [0.1, 0.1, 0.4], [0.1, 0.1, 0.1]], device=device)
    features = torch.tensor([[1, 0], [1, 0], [0, 1]], device=device).double()
    first, higher, other = model(points, features)
    assert not torch.allclose(first, higher) and not torch.allclose(first, other)
    assert not torch.allclose(model(points[:1], features[:1])[0], first)
    assert_close(model(points.double() + 2 * model.voxel_size, features)[0], first)


@names
@pytest.mark.parametrize("late,xyz", [(1, False), (1, "z"), (2, False)])
def test_late_features_change_the_logits_of_their_own_point_alone(device, name, late, xyz):
    model = evaluating(name, device, point_width=16, late_features=late, xyz_features=xyz)
    points, features, _ = packed_batch([150], device)
    for column in range(2):
        changed = features.clone()
        changed[7, column] += 1
        moved = (model(points, changed) != model(points, features)).any(dim=1)
        assert moved[7] and (moved.sum() == 1) == (column >= 2 - late)


@pytest.mark.parametrize("late", [0, 1])
def test_a_bad_point_changes_nothing_that_a_point_branch_learns(device, late):
    model = NARROW["spunet"](point_width=6, late_features=late).to(device, torch.float64)
    points, features, _ = packed_batch([100], device)
    points[-1, 1] = features[-1] = torch.nan
    found, expected = model(points, features), model(points[:-1], features[:-1])
    assert_close(found, torch.cat([expected, expected.new_zeros(1, 3)]))
    weights = list(model.parameters())
    gradients = [torch.autograd.grad(out.sin().sum(), weights) for out in (found, expected)]
    assert_close(*gradients)
    assert all(gradient.any() for gradient in gradients[0])


@names
def test_a_hook_on_any_module_is_called_and_changes_nothing(device, name):
    model = without_randomness(name).to(device, torch.float64)
    batch = packed_batch([40, 20], device)
    expected, calls = model(*batch), []
    for path, module in model.named_modules():
        if type(module) is not torch.nn.ModuleList:
            with module.register_forward_hook(lambda *_, path=path: calls.append(path)):
                assert_close(model(*batch), expected)
            assert calls.count(path) == 1, path


def test_a_coarser_level_follows_the_curves_of_the_finest():
    """The authors get its codes by dropping the last digit of the finer level's."""
    model, levels = NARROW["ptv3"](depths=[4, 4, 4]).double().eval(), []
    model.encoder.register_forward_hook(lambda _, __, found: levels.extend(found))
    model(*packed_batch([200, 30]))
    assert [len(level.orders) for level in levels] == [4] * 3
    for fine, coarse in pairwise(levels):
        for order, expected in zip(fine.orders, coarse.orders, strict=True):
            parents = coarse.grid.voxels.index[order].unique_consecutive()
            assert parents.tolist() == expected.tolist()

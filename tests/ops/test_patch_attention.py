import pytest
import torch
from support.ops import assert_compiles, assert_graph_replays, assert_repeats, exact, laid_out

from layerzoo.ops import patch_attention
from layerzoo.reference import patch_attention as reference

HALF_TYPES = [torch.float16, torch.bfloat16]


def batch(lengths, channels, rotary, dtype=torch.float64, device="cpu", heads=3):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    order = torch.cat(
        [torch.randperm(n) + first for n, first in zip(lengths, offsets, strict=False)]
    )
    qkv = torch.randn(len(order), 3, heads, channels).to(device, dtype)
    coords = torch.randint(-50, 3000, (len(order), 3), device=device) if rotary else None
    return qkv.requires_grad_(), order.to(device), offsets.to(device), coords


def assert_matches_reference(qkv, order, offsets, coords, size, tolerance):
    found = patch_attention(qkv, order, size, offsets=offsets, coords=coords)
    wide = qkv.detach().double().requires_grad_()
    expected = reference.patch_attention(wide, order, offsets, coords, size, 100.0)[0]
    upstream = torch.randn_like(found)
    (gradient,) = torch.autograd.grad(found, qkv, upstream)
    (expected_gradient,) = torch.autograd.grad(expected, wide, upstream.double())
    assert found.dtype == qkv.dtype
    for ours, truth in zip(
        [found, *gradient.unbind(1)], [expected, *expected_gradient.unbind(1)], strict=True
    ):
        scale = truth.abs().max().clamp(min=1)
        assert (ours - truth).abs().max() <= tolerance * scale
        assert (ours - truth).norm() <= tolerance * truth.norm().clamp(min=1)


def test_a_short_last_patch_sees_the_last_points_of_its_cloud(device):
    qkv = torch.zeros(7, 3, 1, 2, device=device)  # equal scores, so each result is a mean
    qkv[:, 2] = torch.arange(7.0).view(7, 1, 1)
    order = torch.tensor([4, 3, 2, 1, 0, 5, 6], device=device)
    found = patch_attention(qkv, order, 3, offsets=torch.tensor([0, 5, 7], device=device))
    assert found[:, 0, 0].tolist() == pytest.approx([1, 1, 3, 3, 3, 5.5, 5.5])


@pytest.mark.parametrize("lengths", [[1], [5], [16], [0, 17, 0, 3, 40, 8, 0]], ids=str)
@pytest.mark.parametrize(("channels", "rotary"), [(16, False), (18, True), (6, True), (5, False)])
def test_exact_types_match_the_reference(device, lengths, channels, rotary):
    for dtype, tolerance in [(torch.float64, 1e-12), (torch.float32, 1e-5)]:
        assert_matches_reference(*batch(lengths, channels, rotary, dtype, device), 8, tolerance)


def test_the_reference_gradient_is_autograds():
    qkv, *rest = batch([11, 3], 6, True)
    results = reference.patch_attention(qkv, *rest, 4, 100.0)
    upstream = torch.randn_like(results[0])
    found = reference.patch_attention_backward(upstream, *results, qkv.detach(), *rest, 4, 100.0)
    torch.testing.assert_close(found, torch.autograd.grad(results[0], qkv, upstream)[0])


def test_the_rotation_depends_on_differences_alone():
    qkv, order, _, coords = batch([9], 18, True)
    found = patch_attention(qkv, order, coords=coords)
    torch.testing.assert_close(patch_attention(qkv, order, coords=coords + 77), found)
    assert not torch.allclose(patch_attention(qkv, order), found, atol=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_stays_in_its_cloud_and_no_rows_work(device, dtype):
    qkv, order, offsets, _ = batch([20, 3], 16, False, dtype, device)
    qkv = qkv.detach()
    qkv[:20] = torch.nan
    found = patch_attention(qkv, order, 8, offsets=offsets)
    assert found[:20].isnan().all() and found[20:].isfinite().all()
    assert patch_attention(qkv[:0], order[:0]).shape == (0, 3, 16)


def test_bad_input_is_named():
    qkv, order, offsets, coords = batch([4], 16, True)
    with pytest.raises(ValueError, match="D must be a multiple of 6"):
        patch_attention(qkv, order, coords=coords)
    with pytest.raises(IndexError, match="order must be between 0 and 3"):
        patch_attention(qkv, order + 1)
    with pytest.raises(ValueError, match="offsets"):
        patch_attention(qkv, order, offsets=offsets // 2)
    with pytest.raises(ValueError, match=r"qkv must have shape \(P, 3, H, D\)"):
        patch_attention(qkv.flatten(1), order)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(("channels", "rotary"), [(16, False), (18, False), (18, True)])
@pytest.mark.parametrize(
    ("lengths", "size"),
    [
        ([1], 1024),
        ([0, 2500, 700, 0, 1024, 1025, 2047, 1, 0], 1024),
        ([33, 100, 47, 48, 49], 48),
        ([1000, 299], 300),
        ([3000], 2048),
        ([7, 9], 1),
    ],
    ids=str,
)
def test_the_kernel_matches_the_reference(dtype, channels, rotary, lengths, size):
    inputs = batch(lengths, channels, rotary, dtype, "cuda")
    assert_matches_reference(*inputs, size, 3 * torch.finfo(dtype).eps)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("rows", [1500, 1001])  # a short patch has absent keys, whose score is 0
def test_the_kernel_follows_scores_that_climb_or_fall_far(dtype, sign, rows):
    qkv, _, offsets, _ = batch([rows], 16, False, dtype, "cuda")
    with torch.no_grad():
        qkv[:, 0, :, 0] = 8 * sign
        qkv[:, 1, :, 0] = torch.linspace(60, 120, rows)[:, None]
    order = torch.arange(rows, device="cuda")
    found = patch_attention(qkv, order, offsets=offsets)
    expected = reference.patch_attention(exact(qkv), order.cpu(), None, None, 1024, 100.0)[0]
    torch.testing.assert_close(
        found.cpu().double(), expected, rtol=0, atol=4 * torch.finfo(dtype).eps
    )
    assert torch.autograd.grad(found.sum(), qkv)[0].isfinite().all()


@pytest.mark.cuda
def test_the_kernel_keeps_the_conventions():
    qkv, order, offsets, coords = batch([700, 90], 18, True, torch.float16, "cuda")

    def attend(qkv):
        return patch_attention(qkv, order, 256, offsets=offsets, coords=coords)

    for layout in ("misaligned", "strided"):
        assert torch.equal(attend(laid_out(qkv, layout)), attend(qkv))
    assert_repeats(attend, qkv)
    assert_graph_replays(attend, qkv)
    assert_compiles(attend, qkv)
    (gradient,) = torch.autograd.grad(attend(qkv).sum(), qkv, create_graph=True)
    with pytest.raises(RuntimeError, match="can't be differentiated twice"):
        gradient.sum().backward()

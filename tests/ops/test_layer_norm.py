import pytest
import torch
import torch.nn.functional as F
from support.ops import assert_compiles, assert_graph_replays, assert_repeats, exact, laid_out

from layerzoo.ops._layer_norm import add_layer_norm, layer_norm_add
from layerzoo.reference import layer_norm as reference


def fused(rows, branch, scale, weight, bias):
    total, normed = add_layer_norm(rows, branch, scale, weight, bias, 1e-5)
    alone = layer_norm_add(branch, None, weight, bias, 1e-5)
    return total, normed, alone, layer_norm_add(rows, branch, weight, bias, 1e-5)


def plain(rows, branch, scale, weight, bias):
    total = rows + (branch if scale is None else scale[:, None] * branch)
    normed = [F.layer_norm(x, weight.shape, weight, bias) for x in (total, branch, rows)]
    return total, normed[0], normed[1], normed[2] + branch


def inputs(rows, channels, dtype, device, scaled=True):
    tensors = [torch.randn(rows, channels).add(1).to(device, dtype) for _ in range(2)]
    tensors += [torch.randn(channels, device=device) for _ in range(2)]
    scale = (torch.rand(rows) < 0.7).to(device, dtype) * 1.5 if scaled else None
    leaves = [tensor.requires_grad_() for tensor in tensors]
    return *leaves[:2], scale, *leaves[2:]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "channels", "scaled"),
    [
        (0, 32, True),
        (1, 8, False),
        (67, 36, True),
        (50, 7, True),
        (40001, 64, False),
        *(
            pytest.param(*case, marks=pytest.mark.cuda)
            for case in [(999, 144, True), (5000, 504, True), (9, 512, False)]
        ),
    ],
)
def test_values_and_gradients_match_torch(device, dtype, rows, channels, scaled):
    given = inputs(rows, channels, dtype, device, scaled)
    wide = [None if tensor is None else exact(tensor) for tensor in given]
    found, expected = fused(*given), plain(*wide)
    assert {result.dtype for result in found} == {dtype}
    upstream = [torch.randn_like(result) for result in found]
    found += torch.autograd.grad(found, given[:2] + given[3:], upstream)
    expected += torch.autograd.grad(expected, wide[:2] + wide[3:], list(map(exact, upstream)))
    for ours, truth in zip(found, expected, strict=True):
        assert (ours.cpu() - truth).norm() <= (2 * torch.finfo(dtype).eps + 2e-6) * truth.norm()


def test_the_reference_gradient_is_autograds():
    rows, branch, scale, weight, bias = map(exact, inputs(5, 8, torch.float32, "cpu"))
    results = reference.add_layer_norm(rows, branch, scale, weight, bias, 1e-5)
    upstream = [torch.randn_like(result) for result in results]
    torch.testing.assert_close(
        reference.layer_norm_backward(*upstream[::-1], results[0], scale, weight, 1e-5),
        torch.autograd.grad(results, (rows, branch, weight, bias), upstream),
    )


@pytest.mark.cuda
def test_the_kernels_keep_the_conventions():
    given = inputs(3000, 72, torch.float32, "cuda")
    for layout in ("misaligned", "strided"):
        torch.testing.assert_close(fused(*(laid_out(x, layout) for x in given)), fused(*given))
    second = []
    for function in (fused, plain):
        loss = sum(result.sin().sum() for result in function(*given))
        (gradient,) = torch.autograd.grad(loss, given[1], create_graph=True)
        second.append(torch.autograd.grad(gradient.square().mean(), given[:2] + given[3:]))
    torch.testing.assert_close(*second, rtol=1e-3, atol=1e-5)
    for check in (assert_repeats, assert_graph_replays, assert_compiles):
        check(fused, *inputs(20, 72, torch.float32, "cuda"))

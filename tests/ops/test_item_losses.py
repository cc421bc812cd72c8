import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, strategies
from support import ops as check

from layerzoo.nn import CrossEntropyLoss, QuadraticLoss
from layerzoo.ops import cross_entropy, quadratic_loss
from layerzoo.reference import cross_entropy as reference

reductions = check.sizes(["mean", "sum", "none"])


def assert_matches(loss, expected, inputs, exact, terms):
    """In value, in the kernel's gradient, and in the formula's that create_graph=True takes."""
    assert loss.dtype == torch.promote_types(inputs[0].dtype, torch.float32)
    check.assert_rounded(loss, expected, terms)
    upstream = torch.rand_like(loss)
    wanted = torch.autograd.grad(expected, exact, upstream.cpu().double())
    for create_graph in (False, True):
        grads = torch.autograd.grad(
            loss, inputs, upstream, retain_graph=True, create_graph=create_graph
        )
        for grad, want in zip(grads, wanted, strict=True):
            check.assert_rounded(grad, want, terms)


@given(
    shape=check.sizes([(), (0,), (1,), (7, 3), (4099,), (65, 1031)]),
    has_target=strategies.booleans(),
    reduction=reductions,
    dtype=check.float_types,
    layout=check.layouts,
)
@example((65, 1031), True, "mean", torch.float32, "contiguous")
@example((65, 1031), False, "none", torch.bfloat16, "contiguous")
def test_quadratic_matches_oracle(device, shape, has_target, reduction, dtype, layout):
    inputs = [
        check.laid_out(torch.randn(shape, device=device).to(dtype), layout).requires_grad_()
        for _ in range(1 + has_target)
    ]
    exact = [check.exact(tensor) for tensor in inputs]
    target = exact[1] if has_target else torch.zeros_like(exact[0])
    expected = 0.7 * F.mse_loss(exact[0], target, reduction=reduction)
    loss = QuadraticLoss(scale=0.7, reduction=reduction)(*inputs)
    assert_matches(loss, expected, inputs, exact, terms=2)


def test_quadratic_default_is_twice_the_square(device):
    a = torch.tensor([1.0, -3], device=device, requires_grad=True)
    loss = quadratic_loss(a, reduction="sum")
    (slope,) = torch.autograd.grad(loss + (a**3).sum(), a, create_graph=True)
    assert loss.item() == 20
    assert slope.tolist() == [4 + 3, -12 + 27]
    assert torch.autograd.grad(slope.sum(), a)[0].tolist() == [4 + 6, 4 - 18]


def test_quadratic_of_halves_does_not_overflow(device):
    assert quadratic_loss(torch.full((5,), 300.0, device=device).half()).item() == 180_000


def focal_oracle(logits, target, weight, smoothing, gamma, reduction):
    losses = F.cross_entropy(logits, target, weight, reduction="none", label_smoothing=smoothing)
    if gamma:
        is_other = torch.arange(logits.shape[1]) != target[:, None]
        losses = losses * ((logits.softmax(1) * is_other).sum(1) + 1e-300) ** gamma
    counted = target[target != -100]
    divisor = len(counted) if weight is None else weight[counted].sum()
    return losses if reduction == "none" else losses.sum() / (divisor if reduction == "mean" else 1)


@given(
    rows=check.sizes([1, 5, 129, 1000]),
    classes=check.sizes([1, 2, 7, 20, 48, 49, 301]),
    weighted=strategies.booleans(),
    smoothing=check.sizes([0.0, 0.2]),
    gamma=check.sizes([0.0, 0.5, 2.0]),
    reduction=reductions,
    dtype=check.float_types,
    layout=check.layouts,
)
@example(1000, 20, False, 0.0, 0.0, "mean", torch.float32, "contiguous")
@example(129, 301, True, 0.2, 2.0, "none", torch.float32, "misaligned")
def test_cross_entropy_matches_oracle(
    device, rows, classes, weighted, smoothing, gamma, reduction, dtype, layout
):
    logits = check.laid_out(3 * torch.randn(rows, classes, device=device).to(dtype), layout)
    target = torch.randint(classes, (rows,))
    target[1::4] = -100
    weight = torch.rand(classes) + 0.5 if weighted else None
    exact = check.exact(logits)
    exact_weight = weight.double() if weighted else None
    expected = focal_oracle(exact, target, exact_weight, smoothing, gamma, reduction)
    loss = CrossEntropyLoss(
        weight=weight, label_smoothing=smoothing, focal_gamma=gamma, reduction=reduction
    ).to(device)(logits.requires_grad_(), target.to(device))
    assert_matches(loss, expected, [logits], [exact], terms=8)
    plain, _ = reference.cross_entropy(
        exact, target, exact_weight, -100, smoothing, gamma, reduction
    )
    torch.testing.assert_close(plain, expected)


@pytest.mark.parametrize("ignored", ["some", "all", "no rows"])
def test_cross_entropy_equals_torch_along_any_dimension(device, ignored):
    clouds = 0 if ignored == "no rows" else 2
    logits = torch.randn(clouds, 5, 3, device=device, requires_grad=True)
    target = torch.randint(5 if ignored == "some" else 1, (clouds, 3), device=device)
    options = {"weight": torch.rand(5, device=device), "ignore_index": 0, "label_smoothing": 0.1}
    ours = cross_entropy(logits, target.int(), dim=1, **options)
    theirs = F.cross_entropy(logits, target, **options)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    wanted = torch.autograd.grad(theirs, logits)[0] if ignored == "some" else 0 * logits
    torch.testing.assert_close(torch.autograd.grad(ours, logits)[0], wanted)


@pytest.mark.parametrize("margin", [30, 60, 95, 200, -200, 1e30])
def test_a_confident_focal_loss_is_finite(device, margin):
    logits = torch.tensor([[margin, 0.0]], device=device, requires_grad=True)
    loss = cross_entropy(logits, torch.tensor([0], device=device), focal_gamma=0.5)
    (kernel,) = torch.autograd.grad(loss, logits, retain_graph=True)
    (formula,) = torch.autograd.grad(loss, logits, create_graph=True)
    (second,) = torch.autograd.grad(formula[0, 0], logits)
    assert all(tensor.isfinite().all() for tensor in (loss, kernel, formula, second))
    torch.testing.assert_close(kernel, formula)


def test_masked_classes_are_harmless_and_nan_is_passed_on(device):
    logits = torch.tensor([[1, -torch.inf, 0], [1, torch.nan, 0]], device=device).requires_grad_()
    target = torch.tensor([0, 0], device=device)
    ours = check.values_and_gradients(lambda x: cross_entropy(x, target, reduction="none"), logits)
    theirs = check.values_and_gradients(
        lambda x: F.cross_entropy(x, target, reduction="none"), logits
    )
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    assert quadratic_loss(logits[1]).isnan()


def both_losses(device, rows=6, dtype=torch.float64, reduction="mean"):
    def losses(logits, other, target, weight):
        options = {"label_smoothing": 0.1, "focal_gamma": 1.5, "reduction": reduction}
        focal = cross_entropy(logits, target, weight=weight.abs(), ignore_index=1, **options)
        return focal, quadratic_loss(logits, other, reduction=reduction)

    logits, other = torch.randn(2, rows, 4, dtype=dtype, device=device)
    target = torch.arange(rows, device=device) % 4
    weight = torch.rand(4, dtype=dtype, device=device)
    return losses, logits.clone().requires_grad_(), other.clone().requires_grad_(), target, weight


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives(device, reduction):
    check.assert_twice_differentiable(*both_losses(device, reduction=reduction))


def test_compiles(device):
    check.assert_compiles(*both_losses(device))


@pytest.mark.cuda
def test_cuda_graph():
    check.assert_graph_replays(*both_losses("cuda"))


def test_sums_repeat(device):
    check.assert_repeats(*both_losses(device, 20_000, torch.float32), runs=3)


def test_opcheck(device):
    _, logits, other, target, weight = both_losses(device)
    ops, one, options = torch.ops.layerzoo, weight.new_ones(()), (1, 0.1, 2.0, "mean")
    torch.library.opcheck(ops.quadratic_loss, (logits, other, 2.0, "none"))
    torch.library.opcheck(ops.quadratic_loss_backward, (one, logits.detach(), None, 2.0, "sum"))
    torch.library.opcheck(ops.cross_entropy, (logits, target, weight, *options))
    arguments = (one, one, logits.detach(), target, weight, *options)
    torch.library.opcheck(ops.cross_entropy_backward, arguments)


def test_errors_name_the_argument():
    logits, target = torch.zeros(2, 3), torch.tensor([0, 1])
    with pytest.raises(IndexError, match="target must be between 0 and 2, got 3"):
        cross_entropy(logits, target + 2)
    with pytest.raises(ValueError, match=r"target must have shape \(3,\), got \(2,\)"):
        cross_entropy(logits, target, dim=0)
    with pytest.raises(ValueError, match="label_smoothing must be between 0 and 1, got 2"):
        cross_entropy(logits, target, label_smoothing=2)
    with pytest.raises(ValueError, match="weight must not require grad"):
        cross_entropy(logits, target, weight=torch.ones(3, requires_grad=True))
    with pytest.raises(ValueError, match=r"target must have shape \(2, 3\), got \(3,\)"):
        quadratic_loss(logits, logits[0])


@pytest.mark.cuda
def test_bad_target_is_a_device_assertion():
    code = "cross_entropy(torch.ones(1, 3).cuda(), torch.tensor([3]).cuda())"
    check.assert_device_assertion(code, "target is out of range")

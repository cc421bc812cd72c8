import pytest
import torch
from support.ops import (
    FLOAT_TYPES,
    assert_compiles,
    assert_graph_replays,
    assert_repeats,
    assert_twice_differentiable,
    exact,
)

from layerzoo.ops import lovasz_softmax


def by_definition(logits, target):
    """Each sorted error, times what it adds to the Jaccard loss of the errors before it."""
    probabilities, target = logits.softmax(1)[target >= 0], target[target >= 0]
    losses = []
    for label in target.unique():
        hits = (target == label).double()
        errors, order = (hits - probabilities[:, label]).abs().sort(descending=True, stable=True)
        missed, false = hits[order].cumsum(0), (1 - hits[order]).cumsum(0)
        jaccard = 1 - (hits.sum() - missed) / (hits.sum() + false)
        losses.append(errors @ jaccard.diff(prepend=jaccard.new_zeros(1)))
    return torch.stack(losses).mean()


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("rows", "classes"), [(1, 1), (1, 3), (33, 2), (2500, 19), (300, 70)])
def test_it_matches_the_definition(device, dtype, rows, classes):
    logits = (2 * torch.randn(rows, classes)).to(device, dtype).requires_grad_()
    target = torch.randint(-1, max(classes - 1, 1), (rows,))
    target[0] = 0
    found = lovasz_softmax(logits, target.to(device), ignore_index=-1)
    wide = exact(logits)
    expected = by_definition(wide, target)
    assert found.item() == pytest.approx(expected.item(), abs=1e-6)
    (gradient,) = torch.autograd.grad(1000 * found, logits)
    (truth,) = torch.autograd.grad(1000 * expected, wide)
    assert (gradient.cpu() - truth).norm() <= (torch.finfo(dtype).eps + 1e-5) * truth.norm()


def test_sure_predictions_give_one_minus_mean_iou(device):
    target = torch.tensor([[0, 0, 0], [1, 1, -100]], device=device)
    logits = 200 * torch.eye(3, device=device)[torch.tensor([[0, 0, 1], [1, 2, 0]])]
    assert lovasz_softmax(logits, target).item() == pytest.approx(1 - (2 / 3 + 1 / 3) / 2)


@pytest.mark.parametrize("rows", [0, 5])
def test_no_targets_give_zero_and_no_gradient(device, rows):
    logits = torch.randn(rows, 4, device=device, requires_grad=True)
    loss = lovasz_softmax(logits, torch.full((rows,), -100, device=device))
    assert loss == 0 and not torch.autograd.grad(loss, logits)[0].any()


def test_nan_is_passed_on_unless_ignored(device):
    logits = torch.tensor([[0.0, 1], [torch.nan, 0]], device=device)
    assert lovasz_softmax(logits, torch.tensor([0, 1], device=device)).isnan()
    assert lovasz_softmax(logits, torch.tensor([0, -100], device=device)).isfinite()


def test_second_derivatives_and_errors():
    target = torch.tensor([0, 2, 1, -100, 2])
    logits = exact(torch.randn(5, 3))
    assert_twice_differentiable(lambda x: lovasz_softmax(x, target), logits)
    with pytest.raises(IndexError, match="target must be between 0 and 2, got -100"):
        lovasz_softmax(logits, target, ignore_index=-1)
    with pytest.raises(ValueError, match="the classes of logits come last"):
        lovasz_softmax(logits.T, target)


@pytest.mark.cuda
def test_the_kernel_keeps_the_conventions():
    logits = torch.randn(5000, 7, device="cuda", requires_grad=True)
    target = torch.randint(7, (5000,), device="cuda", dtype=torch.int32)
    for check in (assert_repeats, assert_graph_replays, assert_compiles):
        check(lovasz_softmax, logits, target)

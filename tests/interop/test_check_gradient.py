import numpy
import pytest
import torch

from layerzoo.interop import array_op, check_gradient, explicit_loss


@pytest.mark.parametrize(
    "function",
    [torch.log, torch.sum, lambda x: x.T, lambda x: x.max(0), lambda x: (x * x).float().mean()],
)
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_right_gradients_pass_at_any_scale(device, function, scale):
    assert check_gradient(function, scale * (torch.rand(3, 4, device=device) + 0.1).T)


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_names_the_input_and_element_that_are_one_percent_off(device, dtype):
    @array_op(dtype=dtype)
    def product(x, y):
        return x * y

    error = torch.ones(2, 3, device=device)
    product.gradient(lambda grad, output, x, y: (grad * y, grad * x * error))
    x, y = torch.rand(2, 2, 3, device=device) + 0.5
    assert check_gradient(product, x, y)
    error[1, 2] = 1.01
    with pytest.raises(AssertionError, match=r"product: .*'y' is off at element \[1, 2\].*1 of 6"):
        check_gradient(product, x, y)


def test_reports_a_loss_in_its_own_units():
    loss = explicit_loss(lambda a: (2 * a * a, 2 * a))
    with pytest.raises(AssertionError, match=r"it is 6, and finite differences give 12 "):
        check_gradient(loss, torch.tensor(3.0))


@pytest.mark.parametrize(
    "gradient",
    [lambda grad, output, x: 2 * x, lambda grad, output, x: x * torch.nan],
    ids=["ignores grad", "nan"],
)
def test_catches_other_mistakes(gradient):
    op = array_op(lambda x: numpy.square(x).sum())
    op.gradient(gradient)
    with pytest.raises(AssertionError, match="is off"):
        check_gradient(op, torch.randn(3))


def test_catches_a_cut_graph():
    with pytest.raises(AssertionError, match="'x' is missing"):
        check_gradient(lambda x: x.detach() * 2, torch.randn(3))


def test_requires_grad_selects_the_inputs_and_they_stay_untouched():
    loss = explicit_loss(lambda a, target: ((a * target).sum(), target))
    a = torch.randn(3, dtype=torch.float64, requires_grad=True)
    before = a.clone()
    assert check_gradient(loss, a, torch.randn(3))
    assert a.grad is None and torch.equal(a, before)


def test_refuses_what_it_cannot_check():
    with pytest.raises(ValueError, match="floating tensor"):
        check_gradient(torch.abs, torch.arange(3))
    with pytest.raises(TypeError, match="floating tensor"):
        check_gradient(torch.argmax, torch.randn(3))
    with pytest.raises(TypeError, match="float32 or float64"):
        check_gradient(torch.Tensor.half, torch.randn(3))


def test_a_float32_module_is_checked_on_a_copy(device):
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).to(device)
    assert check_gradient(module, torch.randn(4, 3, device=device))
    assert module[0].weight.dtype == torch.float32 and module[1].num_batches_tracked == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    with mode():
        assert check_gradient(torch.sin, torch.randn(3))


def test_a_right_gradient_is_not_blamed_for_other_faults():
    x = torch.randn(20)
    with pytest.raises(ValueError, match="other results for the same inputs"):
        check_gradient(torch.nn.Dropout(), x)
    with pytest.raises(ValueError, match="tolerance must be"):
        check_gradient(torch.sin, x, tolerance=-1)
    with pytest.raises(TypeError, match="complex input"):
        check_gradient(lambda x, z: x * z.abs(), x, x.cfloat().requires_grad_())

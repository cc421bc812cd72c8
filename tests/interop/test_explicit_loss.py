import pytest
import torch
from torch.testing import assert_close

from layerzoo.interop import explicit_loss


@explicit_loss
def quadratic(a):
    return (2 * a * a).mean(), 4 * a / a.numel()


def autograd_quadratic(a):
    return (2 * a * a).mean()


def train(loss_function, device, optimizer_type):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2).to(device)
    optimizer = optimizer_type(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(device.type)
    for batches in torch.randn(3, 2, 5, 3, device=device):
        optimizer.zero_grad()
        for batch in batches:
            loss = loss_function(model(batch))
            loss /= len(batches)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return list(model.parameters())


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_trains_like_autograd_under_scaling_and_accumulation(device, optimizer):
    assert_close(train(quadratic, device, optimizer), train(autograd_quadratic, device, optimizer))


def test_a_loss_scale_rescues_a_gradient_too_small_for_float16(device):
    a = torch.full((2**16,), 2.0**-14, dtype=torch.float16, device=device, requires_grad=True)
    loss = quadratic(a)
    (loss * 2**16).backward()
    assert loss.dtype == torch.float32 and (a.grad == 2.0**-12).all()


def test_autocast_is_off_inside(device):
    squared_norm = explicit_loss(lambda a: ((a @ a.T).sum(), 2 * a))
    with torch.autocast(device.type, torch.bfloat16):
        assert squared_norm(torch.tensor([[257.0]], device=device)) == 257**2


def test_inputs_past_the_gradients_get_none(device):
    @explicit_loss
    def dot(a, scale, b, offset):
        return scale * (a * b + offset).sum(), (scale * b, None, scale * a)

    a, b, offset = (torch.randn(3, device=device, requires_grad=True) for _ in range(3))
    dot(a, 2.0, offset=offset, b=b).backward()
    assert_close((a.grad, b.grad), (2 * b, 2 * a))
    assert offset.grad is None


def test_backward_twice_on_a_retained_graph():
    a = torch.randn(4, requires_grad=True)
    loss = 3 * quadratic(a)
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(a.grad, 6 * a)


def test_a_second_derivative_raises_and_drops_no_term(device):
    a = torch.randn(4, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(quadratic(a) + (a**3).sum(), a, create_graph=True)
    assert_close(gradient, a + 3 * a**2)
    with pytest.raises(RuntimeError, match=r"quadratic .* differentiated twice"):
        torch.autograd.grad(gradient.sum(), a)


def test_under_torch_compile():
    a = torch.randn(4, requires_grad=True)
    torch.compile(lambda a: quadratic(a * 2) + 1, backend="aot_eager")(a).backward()
    assert_close(a.grad, 4 * a)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda a: a.sum(), TypeError, r"must return \(value, gradient\)"),
        (lambda a: (a.sum(), None), TypeError, r"must return \(value, gradient\)"),
        (lambda a: (1.0, a), TypeError, "floating tensor, got float"),
        (lambda a: (a, a), ValueError, r"scalar, got shape \(2,\)"),
        (lambda a: (a.sum(), a[:1]), ValueError, "'a' must have its shape"),
    ],
)
def test_a_wrong_result_is_named(function, error, message):
    with pytest.raises(error, match=message):
        explicit_loss(function)(torch.ones(2))

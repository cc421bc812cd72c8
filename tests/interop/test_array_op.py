import copy
import pickle

import numpy
import pytest
import torch
from torch.testing import assert_close

from layerzoo.interop import array_op


@array_op
def log(x):
    return numpy.log(x)


@log.gradient
def _(grad, output, x):
    return grad / x


@array_op
def sine(x, quarter_turns=0):
    return numpy.sin(x + quarter_turns * numpy.pi / 2)


@sine.gradient
def _(grad, output, x, quarter_turns):
    return grad * sine(x, quarter_turns + 1)


@array_op
def double(x):
    return x + x


@double.gradient
def _(grad, output, x):
    return double(grad)


@array_op
def combine(x, scale, y, *, shift=0.0):
    return x * y * scale + shift, x - y, x.argmax()


@combine.gradient
def _(grad, output, x, scale, y, *, shift):
    product, difference, position = grad
    assert position is None and len(output) == 3
    return product * y * scale + difference, None, product * x * scale - difference


def leaf(*shape, device="cpu"):
    return (torch.rand(shape, dtype=torch.float64, device=device) + 0.5).requires_grad_()


def test_derivatives_of_any_order_through_a_non_leaf(device):
    x = leaf(5, device=device)
    derivative = log(x**2)
    for expected in (2 / x, -2 / x**2, 4 / x**3):
        (derivative,) = torch.autograd.grad(derivative, x, torch.ones_like(x), create_graph=True)
        assert_close(derivative, expected)


def test_a_gradient_made_of_array_ops_is_differentiable(device):
    assert torch.autograd.gradgradcheck(sine, (leaf(3, device=device),))


def test_a_gradient_that_uses_the_output_is_differentiable(device):
    exp = array_op(numpy.exp)
    exp.gradient(lambda grad, output, x: grad * output)
    assert torch.autograd.gradgradcheck(exp, (leaf(3, device=device),))


def test_several_inputs_outputs_and_keywords(device):
    x, y = leaf(4, device=device), leaf(4, device=device)
    product, difference, position = combine(x, y=y, scale=3.0, shift=1.0)
    assert_close(product, 3 * x * y + 1)
    assert_close(difference, x - y)
    assert position == x.argmax() and not position.requires_grad
    assert torch.autograd.gradcheck(lambda x, y: combine(x, 3.0, y)[:2], (x, y))


def test_integer_inputs_keep_their_type_under_a_cast(device):
    @array_op(dtype=torch.float32)
    def take(x, index):
        assert (x.dtype, index.dtype) == (numpy.float32, numpy.int32)
        return x[index]

    take.gradient(lambda grad, output, x, index: torch.zeros_like(x).index_add(0, index, grad))
    x = leaf(3, device=device)
    take(x, torch.tensor([2, 2, 0], dtype=torch.int32, device=device)).sum().backward()
    assert x.grad.dtype == torch.float64 and x.grad.tolist() == [1, 0, 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
def test_types_are_kept(device, dtype):
    x = torch.tensor([1.0, 2.5], device=device).to(dtype).requires_grad_()
    result = double(x)
    assert_close(result, 2 * x)
    result.backward(torch.ones_like(result))
    assert_close(x.grad, torch.full_like(x, 2))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1, 1)])
def test_scalars_and_empty_tensors(device, shape):
    x = leaf(*shape, device=device)
    assert_close(double(x), 2 * x)
    assert_close(array_op(lambda a: a)(x), x)


def test_a_conjugate_view_is_resolved(device):
    x = torch.randn(3, dtype=torch.complex64, device=device)
    assert_close(double(x.conj()), 2 * x.conj())


@pytest.mark.parametrize("contiguous", [True, False])
def test_a_transposed_input_and_the_gradient_of_sum(device, contiguous):
    seen = []

    @array_op(contiguous=contiguous)
    def triple(x):
        seen.append(x.flags.c_contiguous)
        return 3 * x

    triple.gradient(lambda grad, output, x: triple(grad))
    x = leaf(2, 3, device=device)
    result = triple(x.T)
    result.sum().backward()
    assert_close(result, 3 * x.T)
    assert_close(x.grad, torch.full_like(x, 3))
    assert seen == [contiguous, contiguous]


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[::-1],
        lambda a: (a + 1)[:, ::-2],
        lambda a: (a + 1)[1:, 1::2].T,
        lambda a: a[1:, 1::2].T,
        lambda a: a[:1][::-1],
        lambda a: a.view(numpy.int64),
        lambda a: numpy.broadcast_to(a.max(axis=0), (2, 4)),
    ],
)
def test_results_that_are_views(device, view):
    x = leaf(5, 4, device=device)[2:]
    assert array_op(view)(x).tolist() == view(x.detach().cpu().numpy()).tolist()


def test_nothing_is_copied(device):
    def address(array):
        return array.ctypes.data if isinstance(array, numpy.ndarray) else array.data.ptr

    seen = []

    @array_op
    def negate(x):
        result = -x
        seen.extend([address(x), address(result)])
        return result

    x = leaf(8, device=device)
    result = negate(x)
    assert seen == [x.data_ptr(), result.data_ptr()]


def test_autograd_knows_a_result_that_shares_an_inputs_memory(device):
    x = leaf(2, 3, device=device).clone()
    result = array_op(lambda a: a.T)(x)
    assert result.data_ptr() == x.data_ptr()
    with pytest.raises(RuntimeError, match="view"):
        result.zero_()


def test_changing_an_input_before_backward_is_caught(device):
    x = leaf(3, device=device).clone()
    result = log(x).sum()
    x.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        result.backward()


def test_numpy_inputs_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        array_op(lambda a: numpy.negative(a, out=a))(torch.ones(2))


def test_inference_mode(device):
    with torch.inference_mode():
        assert double(torch.ones(2, device=device)).tolist() == [2, 2]


def test_the_graph_names_the_op():
    assert log(leaf(2)).grad_fn.name() == "logBackward"


class Network(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)
        self.activation = activation

    def forward(self, x):
        return self.second(self.activation(self.first(x)))


def assert_same_gradients_as_torch(wrap, device):
    model = Network(sine).to(device)
    twin = copy.deepcopy(model)
    twin.activation = torch.sin
    x = torch.randn(5, 3, device=device)
    wrapped = wrap(model)
    wrapped(x).square().sum().backward()
    twin(x).square().sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_under_torch_compile(device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    assert_same_gradients_as_torch(lambda model: torch.compile(model, backend=backend), device)


def test_under_ddp(device):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert_same_gradients_as_torch(torch.nn.parallel.DistributedDataParallel, device)
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_that_holds_an_op_can_be_pickled():
    assert pickle.loads(pickle.dumps(Network(sine))).activation is sine


def exp_gradient(grad, output, x):
    return grad * output


def test_an_op_made_without_the_decorator_can_be_pickled():
    exp = array_op(numpy.exp, dtype=torch.float32)
    exp.gradient(exp_gradient)
    x = leaf(3)
    result = pickle.loads(pickle.dumps(exp))(x)
    assert_close(result, x.float().exp())
    assert_close(torch.autograd.grad(result.sum(), x)[0], result.double())


def test_a_gradient_function_that_leaves_out_an_argument_is_told_so():
    op = array_op(lambda x, scale=2: x * scale)
    op.gradient(lambda grad, output, x: 2 * grad)
    with pytest.raises(TypeError, match="every argument of the op, defaults included"):
        op(leaf(2)).sum().backward()
    op.gradient(lambda grad, output, x, scale: len(scale))
    with pytest.raises(TypeError, match="has no len"):
        op(leaf(2)).sum().backward()


def test_a_missing_gradient_function_names_the_fix():
    @array_op
    def cube(x):
        return x**3

    result = cube(leaf(2))
    with pytest.raises(RuntimeError, match=r"@cube\.gradient"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("gradient", "error", "message"),
    [
        (lambda g: (g, None, g), ValueError, r"'y' must have its shape, \(3,\), got \(2, 3\)"),
        (lambda g: g, ValueError, "returned nothing for input 'y'"),
        (lambda g: (g, g.sum(0)), TypeError, "'scale' must be None"),
        (lambda g: (g.numpy(), None, None), TypeError, "'x' must be a tensor or None"),
        (lambda g: (g.to("meta"), None, None), ValueError, "'x' must be on its device"),
        (lambda g: (g, None, None, None), ValueError, "4 gradients for 3 inputs"),
        (lambda g: None, TypeError, "must return the gradients"),
    ],
)
def test_a_wrong_gradient_is_named(gradient, error, message):
    op = array_op(lambda x, scale, y: x + scale * y)
    op.gradient(lambda grad, *_: gradient(grad))
    with pytest.raises(error, match=message):
        op(leaf(2, 3), 2.0, leaf(3)).sum().backward()


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: double([x, x]), TypeError, "'x' holds tensors"),
        (lambda x: double(x.numpy()), TypeError, "takes tensors and got none"),
        (lambda x: double(x, x), TypeError, "double: too many"),
        (lambda x: double(x.to("meta")), ValueError, "CPU and CUDA"),
        (lambda x: combine(x, 1, x.to("meta")), ValueError, "'y' must be on cpu"),
        (lambda x: array_op(lambda a: None)(x), TypeError, "must return a NumPy array"),
        (lambda x: array_op(abs).gradient(x), TypeError, "gradient takes a function"),
        (lambda x: array_op(torch.float32), TypeError, "options go by keyword"),
        (lambda x: array_op(abs, dtype=numpy.float32), TypeError, "floating torch dtype"),
    ],
)
def test_a_wrong_call_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action(torch.ones(2))

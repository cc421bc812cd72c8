import numpy
import pytest
import torch
from torch.testing import assert_close

from layerzoo.interop import array_op, check_gradient, to_numpy

pytestmark = pytest.mark.cuda

SLOW_CYCLES = 200_000_000


@pytest.fixture
def cupy():
    import cupy

    return cupy


@array_op
def double(x):
    return x + x


@double.gradient
def _(grad, output, x):
    return double(grad)


@pytest.fixture
def x():
    x = torch.zeros(1 << 16, device="cuda")
    double(x.fill_(0))  # Loading a kernel may synchronise, which would hide a race.
    torch.cuda.synchronize()
    return x


def test_a_raw_kernel_reads_a_transposed_half_tensor(cupy):
    kernel = cupy.RawKernel(
        """extern "C" __global__ void square(const float* x, float* y, int n) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < n) y[i] = x[i] * x[i];
        }""",
        "square",
    )

    @array_op(dtype=torch.float32)
    def square(x):
        y = cupy.empty_like(x)
        kernel(((x.size + 127) // 128,), (128,), (x, y, numpy.int32(x.size)))
        return y

    square.gradient(lambda grad, output, x: 2 * x * grad)
    x = torch.randn(7, 5, device="cuda").half()
    assert_close(square(x.T), x.T.float() ** 2)
    assert check_gradient(square, x)


def test_an_elementwise_kernel_is_an_op_as_it_stands(cupy):
    product = array_op(cupy.ElementwiseKernel("T x, T y", "T z", "z = x * y", "product"))
    product.gradient(lambda grad, output, x, y: (product(grad, y), product(grad, x)))
    x, y = (torch.randn(4, dtype=torch.float64, device="cuda", requires_grad=True) for _ in "xy")
    assert torch.autograd.gradgradcheck(product, (x, y))


def test_forward_and_backward_follow_a_side_stream_without_waiting(x):
    upstream = torch.zeros_like(x)
    x.requires_grad_()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.autograd.grad(double(x), x, upstream)  # Fills this stream's memory pool.
        side.synchronize()
        torch.cuda._sleep(5 * SLOW_CYCLES)
        x.detach().fill_(3)
        upstream.fill_(5)
        result = double(x)
        (gradient,) = torch.autograd.grad(result, x, upstream)
        assert not side.query()
    side.synchronize()
    assert (result == 6).all() and (gradient == 10).all()


def test_record_stream_keeps_a_result_alive_for_another_stream(x):
    result, kept = double(x.fill_(3)), torch.empty_like(x)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
        kept.copy_(result)
    result.record_stream(side)
    del result
    overwriting = [double(x.fill_(7)) for _ in range(4)]
    torch.cuda.synchronize()
    assert (kept == 6).all() and (overwriting[0] == 14).all()


def test_memory_comes_from_torch_and_goes_back(cupy, x):
    pool = cupy.get_default_memory_pool()
    pooled, allocated = pool.total_bytes(), torch.cuda.memory_allocated()
    result = array_op(lambda a: (a + 1) * 2)(x)
    assert torch.cuda.memory_allocated() == allocated + x.nbytes
    del result
    assert (pool.total_bytes(), torch.cuda.memory_allocated()) == (pooled, allocated)


def test_cupy_is_left_as_it_was_after_an_error(cupy, x):
    allocator, stream = cupy.cuda.get_allocator(), cupy.cuda.get_current_stream()
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(TypeError, match="CuPy array"):
        array_op(lambda a: numpy.zeros(3))(x)
    assert (cupy.cuda.get_allocator(), cupy.cuda.get_current_stream()) == (allocator, stream)


def test_capture_in_a_cuda_graph(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = double(double(x))
    x.fill_(3)
    graph.replay()
    assert (result == 12).all()


def test_a_result_made_outside_the_op(cupy, x):
    table = cupy.arange(3)
    assert array_op(lambda a: table)(x).tolist() == [0, 1, 2]
    assert to_numpy([table[::-1]])[0].tolist() == [2, 1, 0]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_a_device_that_is_not_current():
    result = double(torch.ones(3, device="cuda:1"))
    assert result.device.index == 1 and result.tolist() == [2, 2, 2]
    assert torch.cuda.current_device() == 0

"""Checks of the conventions that every op keeps."""

import subprocess
import sys
import textwrap

import torch
from hypothesis import strategies
from torch.utils._pytree import tree_leaves

FLOAT_TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
float_types = strategies.sampled_from(FLOAT_TYPES)
index_types = strategies.sampled_from([torch.int32, torch.int64])
layouts = strategies.sampled_from(["contiguous", "misaligned", "strided"])
sizes = strategies.sampled_from


def laid_out(tensor, layout):
    """The same values, one element off alignment or with the dimensions reversed in memory."""
    if layout == "misaligned":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    if layout == "strided":
        reverse = list(range(tensor.dim()))[::-1]
        return tensor.permute(reverse).contiguous().permute(reverse)
    return tensor


def exact(tensor):
    """A float64 leaf on the CPU, for an oracle."""
    return tensor.detach().cpu().double().requires_grad_()


def assert_rounded(actual, expected, terms=1):
    """Equal to a float64 result but for one rounding, and a float32 sum of `terms` unit values."""
    summed_in = torch.float64 if actual.dtype == torch.float64 else torch.float32
    step = torch.finfo(summed_in).eps
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected.detach(),
        rtol=torch.finfo(actual.dtype).eps + 8 * step,
        atol=8 * step * max(terms, 1),
        equal_nan=True,
    )


def assert_twice_differentiable(function, *inputs):
    # Atomic sums on a GPU differ in their last bits from call to call.
    assert torch.autograd.gradcheck(function, inputs, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, inputs, nondet_tol=1e-12)


def values_and_gradients(function, *inputs):
    outputs = tree_leaves(function(*inputs))
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    if not leaves:
        return outputs
    loss = sum(output.sin().sum() for output in outputs if output.requires_grad)
    return [*(output.detach() for output in outputs), *torch.autograd.grad(loss, leaves)]


def assert_compiles(function, *inputs):
    """In one graph with dynamic shapes; through Inductor where that is quick, on a GPU."""
    torch.compiler.reset()
    backend = "inductor" if inputs[0].is_cuda else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    torch.testing.assert_close(
        values_and_gradients(compiled, *inputs), values_and_gradients(function, *inputs)
    )


def assert_graph_replays(function, *inputs):
    """Forward and backward are captured on a side stream, and a replay follows new values."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        values_and_gradients(function, *inputs)
    with torch.cuda.graph(graph, stream=stream):
        captured = values_and_gradients(function, *inputs)
    for tensor in inputs:
        if tensor.is_floating_point():
            tensor.data.copy_(torch.randn_like(tensor))
    graph.replay()
    torch.testing.assert_close(captured, values_and_gradients(function, *inputs))


def assert_repeats(function, *inputs, runs=10):
    first = values_and_gradients(function, *inputs)
    for _ in range(runs):
        torch.testing.assert_close(values_and_gradients(function, *inputs), first, rtol=0, atol=0)


def assert_device_assertion(code, message):
    """A device-side assertion ends the CUDA context, so `code` runs in a process of its own."""
    imports = "import torch\nfrom layerzoo.ops import *"
    script = f"{imports}\n{textwrap.dedent(code)}\ntorch.cuda.synchronize()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode != 0
    assert "Assertion" in result.stdout + result.stderr
    assert message in result.stdout + result.stderr

"""Every op under torch.func and forward mode, against plain autograd, sample by sample."""

import pytest
import torch
from support import calls
from support.calls import LABELS
from support.inner_calls import GPU_CALLS, INNER_CALLS, heads
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from layerzoo import native, ops

CALLS = calls.CALLS | INNER_CALLS | {name: GPU_CALLS[name] for name in ("layer_norm", "lovasz")}
ONCE_DIFFERENTIABLE = {"sinkhorn_divergence", "packed_sinkhorn"}
NEVER_TRANSFORMED = {
    # Layers choose other ops under a transform.
    "_cells_from_zero",
    "_feed_forward",
    "_feed_forward_backward",
    "_linear",
    "_linear_backward",
    "_norm_act_train",
    "convolve_and_normalize",
    "convolve_back_and_add",
    # These take only integers.
    "edge_list",
    "list_table_pairs",
    "order_table_rows",
    "summarize_batch",
}
names = pytest.mark.parametrize("name", CALLS)


@pytest.fixture
def samples(request, device):
    if device.type == "cuda" and request.node.callspec.params.get("name") in GPU_CALLS:
        pytest.skip("its kernel takes no float64")
    return torch.randn(3, 2, 4, 3, dtype=torch.float64, device=device)


@pytest.fixture(autouse=True)
def references_for_gpu_libraries(monkeypatch):
    def load(library, device, load=native.load):
        return (library not in GPU_CALLS or device.type == "cuda") and load(library, device)

    monkeypatch.setattr(native, "load", load)


def loss_of(name):
    return lambda x: CALLS[name](x).sin().sum()


def test_every_registered_op_has_a_call():
    reached = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            reached.add(op._schema.name)
            return op(*args, **(kwargs or {}))

    x = torch.randn(2, 4, 3, dtype=torch.float64)
    with Record():
        for call in (CALLS | GPU_CALLS).values():
            jacobian(lambda x, call=call: call(x).sin().sum(), x)
        func.grad(loss_of("neighbor_pool"))(x)  # whose norms then measure in an op of their own
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("layerzoo::")}
    missing = {name.removeprefix("layerzoo::") for name in registered - reached}
    assert not missing - NEVER_TRANSFORMED, "add a call of each to tests/support/calls.py"


def test_vmap_keeps_a_loss_in_the_graph():
    x = torch.ones(2, 3, requires_grad=True)
    (func.vmap(ops.quadratic_loss)(x).sum() + x.sum()).backward()
    assert_close(x.grad, torch.full((2, 3), 7 / 3))


@names
def test_vmap_is_a_loop(name, samples):
    call, loss = CALLS[name], loss_of(name)
    expected = torch.stack([call(x) for x in samples])
    assert_close(func.vmap(call, in_dims=2)(samples.movedim(0, 2)), expected)
    assert_close(func.vmap(func.vmap(call))(samples[None]), expected[None])
    gradients = torch.stack([jacobian(loss, x) for x in samples])
    assert_close(func.vmap(func.grad(loss))(samples), gradients)
    assert_close(jacobian(lambda xs: func.vmap(loss)(xs).sum(), samples), gradients)
    assert_close(func.grad(lambda xs: func.vmap(loss)(xs).sum())(samples), gradients)


@names
def test_every_way_to_a_jacobian_agrees(name, samples):
    call, (x, tangent, _) = CALLS[name], samples
    expected = jacobian(call, x)
    assert expected.any()
    assert_close(func.jacrev(call)(x), expected)
    assert_close(func.jacfwd(call)(x), expected)
    assert_close(jacobian(call, x, vectorize=True), expected)
    assert_close(func.functionalize(call)(x), call(x))
    pushed = (expected * tangent).sum((-3, -2, -1))
    assert_close(torch.autograd.functional.jvp(call, x, tangent)[1], pushed)
    with torch.no_grad(), forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(call(forward_ad.make_dual(x, tangent)))[1], pushed)


def hessian_without_grad_mode(loss, x):
    with torch.no_grad():
        return func.hessian(loss)(x)


def hessian_of_a_finished_vjp(loss, x):
    return jacobian(lambda x: func.vjp(loss, x)[1](x.new_ones(()))[0], x, vectorize=True)


HESSIANS = [
    hessian_without_grad_mode,
    hessian_of_a_finished_vjp,
    lambda loss, x: func.jacrev(func.jacrev(loss))(x),
    lambda loss, x: func.jacrev(func.jacfwd(loss))(x),
    lambda loss, x: func.jacfwd(func.jacfwd(loss))(x),
    lambda loss, x: jacobian(lambda x: jacobian(loss, x, create_graph=True, vectorize=True), x),
]


@names
def test_second_derivatives_are_right_or_refused(name, samples):
    loss, x = loss_of(name), samples[0]
    if name in ONCE_DIFFERENTIABLE:
        for method in HESSIANS:
            with pytest.raises(RuntimeError, match="differentiated twice"):
                method(loss, x)
        return
    expected = hessian(loss, x)
    for method in HESSIANS:
        assert_close(method(loss, x), expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_attention_has_every_first_derivative(device, samples):
    def loss(x):
        return ops.patch_attention(*heads(x), 4).float().sin().sum()

    expected = torch.stack([jacobian(loss, x) for x in samples])
    samples, tolerance = (samples.half(), 0.03) if device.type == "cuda" else (samples, 1e-5)
    for transform in (func.grad, func.jacfwd):
        found = func.vmap(transform(loss))(samples)
        assert_close(found.double(), expected, rtol=tolerance, atol=tolerance)


def test_the_attention_kernel_refuses_a_second_derivative():
    call, samples = GPU_CALLS["patch_attention"], torch.randn(3, 2, 4, 3, dtype=torch.float64)
    expected = torch.stack([jacobian(call, x) for x in samples])
    assert_close(func.vmap(func.jacrev(call))(samples), expected)
    for method in HESSIANS:
        with pytest.raises(RuntimeError, match="differentiated twice"):
            method(lambda x: call(x).sin().sum(), samples[0])


def test_each_sample_has_its_own_target(samples):
    logits, targets = samples[:, 0], LABELS.to(samples.device)[[0, 1, 0]]
    found = func.vmap(func.grad(ops.cross_entropy))(logits, targets)
    assert_close(found, func.vmap(func.grad(torch.nn.functional.cross_entropy))(logits, targets))


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
def test_class_weights_never_pass_for_constants(transform, samples):
    def losses(weights):
        target = LABELS.to(samples.device)
        return func.vmap(lambda w: ops.cross_entropy(samples[0], target, weight=w))(weights)

    with pytest.raises(ValueError, match="weight must not require grad"):
        transform(losses)(samples.new_ones(2, 3))


@pytest.mark.parametrize("name", ["knn", "quadratic_loss"])
def test_vmap_over_no_samples(name, samples):
    assert func.vmap(CALLS[name])(samples[:0]).shape == (0, *CALLS[name](samples[0]).shape)


def test_an_op_called_by_its_name_is_transformed_too(samples):
    def loss(x):
        return torch.ops.layerzoo.quadratic_loss(x, None, 2.0, "sum")

    x, tangent, _ = samples
    assert_close(func.vmap(func.grad(loss))(samples), 4 * samples)
    with forward_ad.dual_level():
        pushed = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, tangent))).tangent
    assert_close(pushed, (4 * x * tangent).sum())


@pytest.mark.slow
def test_per_sample_gradients_compile(samples):
    gradients = func.vmap(func.grad(loss_of("knn")))
    compiled = torch.compile(gradients, backend="aot_eager", fullgraph=True)
    assert_close(compiled(samples), gradients(samples))

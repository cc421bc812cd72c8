import pytest
import torch

from layerzoo.interop import array_op, explain_gradient, explicit_loss

negate = array_op(lambda a: -a)
negate.gradient(lambda grad, output, a: -grad)
dot = explicit_loss(lambda a, target: ((a * target).sum(), target))


def with_sum(tensor):
    return tensor.sum(), tensor


def retained(tensor):
    tensor.retain_grad()
    return tensor


def sibling(x):
    first, second = x.unbind()
    return first, retained(second)


CASES = {
    "leaf": (with_sum, "will be filled"),
    "through an array op": (lambda x: (negate(x).sum(), x), "will be filled"),
    "retained": (lambda x: with_sum(retained(x * 2)), "will be filled"),
    "product": (lambda x: with_sum(x * 2), "not a leaf, as MulBackward0"),
    "cast": (lambda x: with_sum(x.double()), "a move or cast"),
    "integer": (lambda x: (x.sum(), x.long()), "torch.int64"),
    "constant": (lambda x: (x.sum(), x.detach()), "does not require grad"),
    "no graph": (lambda x: (x.detach().sum(), x), "no graph at all"),
    "cut": (lambda x: ((x.detach() * torch.ones(2, requires_grad=True)).sum(), x), "not connected"),
    "unused sibling": (sibling, "not connected"),
    "target": (lambda x: (dot(torch.ones(2, requires_grad=True), x), x), "not connected"),
}


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("case", CASES)
def test_the_explanation_agrees_with_backward(case):
    build, expected = CASES[case]
    output, tensor = build(torch.ones(2, requires_grad=True))
    assert expected in explain_gradient(output, tensor)
    if output.requires_grad:
        output.backward()
    assert (tensor.grad is not None) == (expected == "will be filled")
    assert expected in explain_gradient(output, tensor)


def test_a_deep_graph_with_shared_nodes():
    output = x = torch.ones((), requires_grad=True)
    for _ in range(2000):
        output = output * output
    assert "will be filled" in explain_gradient(output, x)


def test_under_inference_mode():
    x = torch.ones(2, requires_grad=True)
    output = x.sum()
    with torch.inference_mode():
        assert "will be filled" in explain_gradient(output, x)

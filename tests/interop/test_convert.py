from collections import namedtuple

import numpy
import pytest
import torch

from layerzoo.interop import to_leaf, to_numpy


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.bfloat16, "float32"), (torch.float16, "float16"), (torch.float64, "float64")],
)
def test_to_numpy_gives_an_independent_copy(device, dtype, expected):
    tensor = torch.ones(1, dtype=dtype, device=device, requires_grad=True)
    array = to_numpy(tensor.expand(2))
    array[0] = 5
    assert array.dtype == expected and array.tolist() == [5, 1] and tensor.item() == 1


def test_to_numpy_walks_containers(device):
    Pair = namedtuple("Pair", "first second")
    tensor, array = torch.tensor([1, 4], device=device), numpy.zeros(2)
    result = to_numpy({"a": [Pair(tensor, "name"), (array, None)], "b": tensor.max(0)})
    pair, (copied, nothing) = result["a"]
    assert isinstance(pair.first, numpy.ndarray) and pair.first.tolist() == [1, 4]
    assert pair.second == "name" and nothing is None and not numpy.shares_memory(array, copied)
    assert isinstance(result["b"].values, numpy.ndarray) and result["b"].values == 4


def test_to_numpy_shares_on_request():
    tensor = torch.zeros(2, requires_grad=True)
    to_numpy([tensor], copy=False)[0][1] = 5
    assert tensor.tolist() == [0, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch.Tensor.bfloat16, "bfloat16"),
        (torch.Tensor.to_sparse, "sparse"),
        (lambda tensor: tensor.cfloat().conj(), "conjugate"),
        pytest.param(torch.Tensor.cuda, "cuda:0", marks=pytest.mark.cuda),
    ],
)
def test_to_numpy_copies_what_it_refuses_to_share(change, message):
    tensor = change(torch.tensor([0.0, 2.0]))
    assert to_numpy(tensor).tolist() == [0, 2]
    with pytest.raises(ValueError, match=message):
        to_numpy(tensor, copy=False)


def test_to_leaf_gets_a_gradient_after_a_move(device):
    source = torch.ones(2, requires_grad=True)
    leaf = to_leaf(source * 3, device, torch.float64)
    leaf.square().sum().backward()
    assert (leaf.device.type, leaf.dtype) == (device.type, torch.float64)
    assert leaf.grad.tolist() == [6, 6] and source.grad is None


def test_to_leaf_never_shares_memory():
    source = torch.ones(2)
    assert to_leaf(source).data_ptr() != source.data_ptr() and not source.requires_grad


def test_to_leaf_needs_a_float_dtype_for_integers():
    with pytest.raises(TypeError, match=r"int64 .* dtype=torch\.float32"):
        to_leaf(torch.arange(3))
    assert to_leaf(torch.arange(3), dtype=torch.float32).requires_grad


def test_to_leaf_names_a_misplaced_or_foreign_dtype():
    with pytest.raises(TypeError, match=r"pass dtype=torch\.float64"):
        to_leaf(torch.ones(2), torch.float64)
    with pytest.raises(TypeError, match="dtype must be a torch dtype"):
        to_leaf(torch.ones(2), dtype=numpy.float32)

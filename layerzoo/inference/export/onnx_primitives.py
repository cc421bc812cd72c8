"""What the voxel ops need and torch's exporter lacks: a stable sort, and three ONNX loops."""

from typing import Any

import torch
from onnxscript import BOOL, INT32, INT64, graph, script
from onnxscript import opset18 as op
from torch import Tensor

from layerzoo.inference.export.onnx_search import Floats, Integers, constant

_LIBRARY = torch.library.Library("layerzoo_onnx", "DEF")
# These exist only between two steps of an export, and never run.
_LIBRARY.define("curve_codes(Tensor cells, int bits, bool is_hilbert) -> Tensor")
_LIBRARY.define("sum_over_slots(Tensor features, Tensor weight, Tensor index) -> Tensor")
curve_codes = torch.ops.layerzoo_onnx.curve_codes.default
sum_over_slots = torch.ops.layerzoo_onnx.sum_over_slots.default


@torch.library.register_fake(curve_codes, lib=_LIBRARY)
def _(cells: Tensor, bits: int, is_hilbert: bool) -> Tensor:
    return cells.new_empty(cells.shape[0])


@torch.library.register_fake(sum_over_slots, lib=_LIBRARY)
def _(features: Tensor, weight: Tensor, index: Tensor) -> Tensor:
    return features.new_empty(index.shape[0], weight.shape[2])


@script()
def _curve_codes(cells: Integers, bits: Integers, top: Integers, is_hilbert: Integers) -> Integers:
    """`reference.serialize.curve_codes` in one pass from the `top` bit down. Flags are 0 or 1."""

    @graph()
    def next_bit(
        step: INT64, go_on: BOOL, x: Integers, y: Integers, z: Integers, code: Integers, bit: INT64
    ):
        x_set = x / bit % 2
        y_set = y / bit % 2
        z_set = z / bit % 2
        code = 2 * code + (x_set + code % 2 * is_hilbert) % 2
        code = 2 * code + (y_set + code % 2 * is_hilbert) % 2
        code = 2 * code + (z_set + code % 2 * is_hilbert) % 2
        lower = (bit - 1) * is_hilbert
        x = op.BitwiseXor(x, x_set * lower)
        swap = op.BitwiseAnd(op.BitwiseXor(x, y), (1 - y_set) * lower)
        x = op.BitwiseXor(x, swap + y_set * lower)
        y = op.BitwiseXor(y, swap)
        swap = op.BitwiseAnd(op.BitwiseXor(x, z), (1 - z_set) * lower)
        x = op.BitwiseXor(x, swap + z_set * lower)
        return op.Identity(go_on), x, y, op.BitwiseXor(z, swap), code, bit / 2

    xs = op.Gather(cells, 0, axis=1)
    ys = op.Gather(cells, 1, axis=1)
    zs = op.Gather(cells, 2, axis=1)
    _x, _y, _z, codes, _bit = op.Loop(bits, None, xs, ys, zs, xs * 0, top, body=next_bit)
    return codes


@script()
def _sum_over_slots(features: Floats, weight: Floats, index: Integers) -> Floats:
    padded = op.Pad(features, [0, 0, 1, 0])  # An empty slot's -1 finds this last row of zeros.
    sizes = op.Concat(op.Shape(index, end=1), op.Shape(weight, start=2), axis=0)
    total = op.CastLike(op.ConstantOfShape(sizes), features)
    for slot in range(op.Squeeze(op.Shape(weight, end=1))):
        rows = op.Gather(padded, op.Gather(index, slot, axis=1))
        total = total + op.MatMul(rows, op.Gather(weight, slot))
    return total


@script()
def _count_below(keys: Integers, values: Integers) -> Integers:
    """How many of the rising `keys` are less than each value, by halving."""
    padded = op.Pad(keys, [0, 1], 9223372036854775807)

    @graph()
    def halve(step: INT64, go_on: BOOL, count: Integers, length: INT64):
        half = length / 2
        is_below = op.Gather(padded, count + (half - 1)) < values
        rest = length - half
        return rest > 1, count + half * op.Cast(is_below, to=INT64.dtype), rest

    size = op.Squeeze(op.Shape(padded))
    counts, _length = op.Loop(None, size > 1, values * 0, size, body=halve)
    return counts


def _translate_curve_codes(cells: Any, bits: int, is_hilbert: bool) -> Any:
    numbers = bits, 2 ** (bits - 1), is_hilbert
    return _curve_codes(cells, *(constant(number, INT64) for number in numbers))


def _translate_sum_over_slots(features: Any, weight: Any, index: Any) -> Any:
    return _sum_over_slots(features, weight, op.Cast(index, to=INT64.dtype))


def _searchsorted(keys: Any, values: Any, out_int32: bool = False, right: bool = False) -> Any:
    if len(keys.shape) != 1 or not (keys.dtype.is_integer() and values.dtype.is_integer()):
        raise NotImplementedError("searchsorted and bucketize take one row of integers here")
    values = op.Add(op.Cast(values, to=INT64.dtype), constant(right, INT64))
    count = _count_below(op.Cast(keys, to=INT64.dtype), values)
    return op.Cast(count, to=INT32.dtype) if out_int32 else count


def _bucketize(values: Any, keys: Any, out_int32: bool = False, right: bool = False) -> Any:
    return _searchsorted(keys, values, out_int32, right)


def _stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    axis = dim % len(values.shape)
    count = op.Shape(values, start=axis, end=axis + 1)
    return op.TopK(values, count, axis=axis, largest=descending)


TRANSLATIONS: dict[Any, Any] = {
    curve_codes: _translate_curve_codes,
    sum_over_slots: _translate_sum_over_slots,
    torch.ops.aten.searchsorted.Tensor: _searchsorted,
    torch.ops.aten.bucketize.Tensor: _bucketize,
    torch.ops.aten.sort.stable: _stable_sort,
}

"""Stands in for the one function of `flash_attn` that point-cloud networks call."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo import ops
from layerzoo.compat._missing import not_offered, refuse_other_names
from layerzoo.ops._checks import as_count, as_number, check_floats, check_indices, check_same_device
from layerzoo.reference.common import check_range

__all__ = ["flash_attn_varlen_qkvpacked_func"]
__getattr__ = refuse_other_names("flash_attn")


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """Softmax attention within each span of rows: (total, 3, H, D) gives (total, H, D).

    `cu_seqlens` rises from 0 to `total`, in steps of at most `max_seqlen`. In place of
    `deterministic`, `torch.use_deterministic_algorithms` applies.
    """
    for option, is_used in {
        "window_size": tuple(window_size) != (-1, -1),
        "softcap": softcap > 0,
        "alibi_slopes": alibi_slopes is not None,
        "return_attn_probs": return_attn_probs,
    }.items():
        if is_used:
            raise NotImplementedError(not_offered(f"flash_attn's option {option}"))
    check_floats("qkv", qkv, "total", 3, "H", "D")
    check_indices("cu_seqlens", cu_seqlens, "B + 1")
    check_same_device(qkv=qkv, cu_seqlens=cu_seqlens)
    longest, dropout = as_count("max_seqlen", max_seqlen), as_number("dropout_p", dropout_p, 0, 1)
    check_range("the steps of cu_seqlens", cu_seqlens.diff(), 0, longest, ValueError)
    if qkv.numel() == 0:
        return qkv.sum(1)
    usual_scale = qkv.shape[3] ** -0.5
    scale = usual_scale if softmax_scale is None else as_number("softmax_scale", softmax_scale)
    rows = torch.arange(qkv.shape[0], device=qkv.device)
    if dropout == 0 and not causal and math.isclose(scale, usual_scale):
        return ops.patch_attention(qkv, rows, longest, offsets=cu_seqlens)
    with torch.autocast(qkv.device.type, enabled=False):
        return _attend_padded(qkv, rows, cu_seqlens.long(), longest, dropout, scale, causal)


def _attend_padded(
    qkv: Tensor,
    rows: Tensor,
    offsets: Tensor,
    longest: int,
    dropout: float,
    scale: float,
    causal: bool,
) -> Tensor:
    """Pads each span to the longest, for torch's attention."""
    total, _, heads, channels = qkv.shape
    check_range("cu_seqlens[0]", offsets[:1], 0, 0, ValueError)
    check_range("cu_seqlens[-1]", offsets[-1:], total, total, ValueError)
    span = torch.bucketize(rows, offsets[1:], right=True)
    places = span * longest + rows - offsets[span]
    padded = qkv.new_zeros((offsets.shape[0] - 1) * longest, 3, heads, channels)
    padded = padded.index_copy(0, places, qkv).unflatten(0, (-1, longest))
    spare = -channels % 8  # or torch writes out the scores
    queries, keys, values = F.pad(padded, (0, spare)).permute(2, 0, 3, 1, 4)
    # Padding comes last, where a causal query never looks. An empty span looks at its zeros.
    present = torch.arange(longest, device=qkv.device) < offsets.diff().clamp(min=1)[:, None]
    mask = None if causal else present[:, None, None]
    attended = F.scaled_dot_product_attention(
        queries, keys, values, mask, dropout, bool(causal), scale=scale
    )
    return attended[..., :channels].transpose(1, 2).flatten(0, 1).index_select(0, places)

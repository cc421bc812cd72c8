"""What a BatchNorm module normalises with: running statistics, or a batch's on all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from layerzoo.ops._batch_norm_act import sum_over_ranks
from layerzoo.ops._transforms import is_transformed
from layerzoo.reference.batch_norm_act import track


def uses_batch(norm: Any) -> bool:
    return norm.training or norm._buffers["running_mean"] is None


def tensors_of(norm: Any, dtype: torch.dtype) -> list[Any]:
    """Its weight, bias, running mean and running variance as `dtype`; each may be None."""
    tensors = [norm.weight, norm.bias, norm._buffers["running_mean"], norm._buffers["running_var"]]
    return [t if t is None or t.dtype == dtype else t.to(dtype) for t in tensors]


def kernel_running(norm: Any, dtype: torch.dtype) -> tuple[Any, Any, Any, float] | None:
    """The running statistics that a kernel is to update; None if `share_and_track` must do it."""
    if torch.compiler.is_compiling() or is_transformed() or process_group(norm):
        return None
    buffers = norm._buffers
    mean = buffers["running_mean"]
    if mean is None or not (norm.training and norm.track_running_stats):
        return None, None, None, 0.0
    if mean.dtype != dtype or norm.momentum is None:
        return None
    return mean, buffers["running_var"], buffers["num_batches_tracked"], norm.momentum


def share_and_track(norm: Any, moments: Tensor) -> tuple[Tensor, str]:
    """The moments over all ranks, and the name of their group. Updates the running statistics."""
    if group := process_group(norm):
        moments = _merge_ranks(moments, group)
    if norm.training and norm.track_running_stats and norm._buffers["running_mean"] is not None:
        running = norm.running_mean, norm.running_var, norm.num_batches_tracked
        if not torch.compiler.is_compiling():
            _refuse_captured(running[0], moments)
        track(moments, *running, norm.momentum)
    return moments, group


def _refuse_captured(buffer: Tensor, moments: Tensor) -> None:
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    if is_wrapped(moments) and not is_wrapped(buffer):
        raise RuntimeError(
            "a BatchNorm in training can't update its running statistics under torch.func: call "
            "eval(), pass the buffers in, or use torch.func.replace_all_batch_norm_modules_"
        )


def process_group(norm: Any) -> str:
    """The name of the ranks that share this batch's moments; empty if there is only one."""
    if not (isinstance(norm, nn.SyncBatchNorm) and norm.training):
        return ""
    if not (dist.is_available() and dist.is_initialized()):
        return ""
    group: Any = norm.process_group or dist.group.WORLD
    return group.group_name if dist.get_world_size(group) > 1 else ""


def _merge_ranks(moments: Tensor, group: str) -> Tensor:
    # In float64, sums of squares keep a float32 variance intact under a large mean.
    mean, variance, _, count = moments.double()
    totals = torch.stack([count, count * mean, count * (variance + mean * mean)])
    count, total, squares = sum_over_ranks(totals, group)
    mean = total / count.clamp(min=1)
    spread = (squares - total * mean).clamp(min=0)
    merged = [mean, spread / count.clamp(min=1), spread / (count - 1).clamp(min=1), count]
    return torch.stack(merged).to(moments.dtype)

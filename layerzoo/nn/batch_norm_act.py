"""BatchNorm, a residual and an activation in one pass over the rows."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from layerzoo.nn import _statistics
from layerzoo.nn._choices import Activation, build_activation
from layerzoo.nn._fusing import BATCH_NORMS, is_stock, kernel_activation
from layerzoo.ops import _batch_norm_act as steps
from layerzoo.ops._checks import as_count, as_number, check_floats, promote, wide_type
from layerzoo.reference import batch_norm_act as reference


class BatchNormAct(nn.Module):
    """`activation(BatchNorm(features) + residual)` on channel-last rows.

    Only the features are kept for the gradient, and with a residual also the result (for GELU, the
    residual). A training batch of one row gives `activation(bias + residual)`, and neither it nor
    an empty one moves the running statistics.

    Args:
        channels: width of the features.
        activation: a name in `torch.nn`, a module, a function or None. ReLU, leaky ReLU and GELU
            are fused, and any other follows the kernel.
        eps: added to the variance.
        momentum: of the running statistics; None for their plain average.
    """

    def __init__(
        self,
        channels: int,
        activation: Activation = "relu",
        *,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
    ) -> None:
        super().__init__()
        self.channels = as_count("channels", channels, 1)
        momentum = None if momentum is None else as_number("momentum", momentum, 0, 1)
        self.norm = nn.BatchNorm1d(channels, as_number("eps", eps, 0), momentum)
        self.activation = build_activation(activation)

    def forward(self, features: Tensor, residual: Tensor | None = None) -> Tensor:
        """`(..., channels)`, and a residual of that shape, to the same shape."""
        check_floats("features", features)
        children = self._modules
        return normalize(features, children["norm"], children["activation"], residual)


def normalize(
    features: Tensor,
    norm: Any,
    activation: Activation = None,
    residual: Tensor | None = None,
    counted: Tensor | None = None,
) -> Tensor:
    """`activation(norm(features) + residual)`, with all leading dimensions as rows.

    A plain `BatchNorm1d` or `SyncBatchNorm` is fused. Any other module is called, as is one with a
    hook or a parametrization. Rows where `counted` is False stay out of the batch's statistics.
    """
    if residual is not None:
        check_floats("residual", residual, *features.shape)
        if residual.dtype != features.dtype:
            features, residual = promote(features, residual)
    if not is_stock(norm, *BATCH_NORMS):
        normalized = call_norm(norm, features, counted)
        return _activate(activation, normalized if residual is None else normalized + residual)

    if features.dim() < 2 or features.shape[-1] != norm.num_features:
        raise ValueError(
            f"features must have shape (P, {norm.num_features}), got {tuple(features.shape)}"
        )
    if fused := kernel_activation(activation):
        return fused_normalize(features, norm, *fused, residual, counted)
    return _activate(activation, fused_normalize(features, norm, 1.0, False, residual, counted))


def fused_normalize(
    features: Tensor,
    norm: Any,
    slope: float,
    is_gelu: bool,
    residual: Tensor | None,
    counted: Tensor | None,
) -> Tensor:
    """`normalize` where the caller has made sure that the kernel may stand in for `norm`."""
    wide = wide_type(features.dtype)
    weight, bias, mean, variance = _statistics.tensors_of(norm, wide)
    inputs, settings = (features, residual, counted, weight, bias), (norm.eps, slope, is_gelu)
    if not _statistics.uses_batch(norm):
        return steps.apply(*inputs, None, mean, variance, *settings, "")
    if running := _statistics.kernel_running(norm, wide):
        return steps.train(*inputs, *running, *settings)[0]
    moments, group = _statistics.share_and_track(norm, steps.moments(features, counted))
    return steps.apply(*inputs, moments, None, None, *settings, group)


def call_norm(norm: nn.Module, features: Tensor, counted: Tensor | None = None) -> Tensor:
    """Calls any norm once, on `(rows, C)`. One that may take statistics sees the counted rows."""
    rows = features.flatten(0, -2)
    inner = [module for module in norm.modules() if isinstance(module, _BatchNorm)]
    if counted is None or not any(map(_statistics.uses_batch, inner)):
        return norm(rows).view_as(features)
    counted = counted.flatten()
    normalized = norm(rows[counted])
    mean, variance = reference.moments(rows, counted)[:2]
    others = reference.normalize(rows, inner[0].weight, inner[0].bias, mean, variance, inner[0].eps)
    return others.to(normalized.dtype).index_put((counted,), normalized).view_as(features)


def _activate(activation: Activation, x: Tensor) -> Tensor:
    return (activation if callable(activation) else build_activation(activation))(x)

"""The module over patch_attention."""

from torch import Tensor, nn

from layerzoo.nn._checks import check_like_weight
from layerzoo.nn._row_layers import RowLinear
from layerzoo.ops import patch_attention
from layerzoo.ops._checks import as_count, as_positive, check_floats


class PatchAttention(nn.Module):
    """Multi-head self-attention within patches of serialized rows; see `ops.patch_attention`."""

    def __init__(
        self, channels: int, heads: int, patch_size: int = 1024, *, rotary_base: float = 100.0
    ) -> None:
        super().__init__()
        self.channels, self.heads = as_count("channels", channels, 1), as_count("heads", heads, 1)
        if channels % heads:
            raise ValueError(f"heads must divide channels, got {heads} and {channels}")
        self.patch_size = as_count("patch_size", patch_size, 1)
        self.rotary_base = as_positive("rotary_base", rotary_base)
        self.qkv = RowLinear(channels, 3 * channels)
        self.output = RowLinear(channels, channels)

    def forward(
        self,
        features: Tensor,
        order: Tensor,
        offsets: Tensor | None = None,
        coords: Tensor | None = None,
    ) -> Tensor:
        """(P, C) to (P, C). With `coords`, queries and keys get a rotary embedding."""
        check_floats("features", features, "P", self.channels)
        check_like_weight("features", features, self.qkv.weight)
        attended = patch_attention(
            self.qkv(features).unflatten(1, (3, self.heads, -1)),
            order,
            self.patch_size,
            offsets=offsets,
            coords=coords,
            rotary_base=self.rotary_base,
        )
        return self.output(attended.flatten(1))

    def extra_repr(self) -> str:
        return f"heads={self.heads}, patch_size={self.patch_size}"

"""The checks that tell a packed batch, (P, D) with offsets, from a padded one, (B, N, D)."""

from torch import Tensor

from layerzoo.ops._checks import check_indices


def is_packed(tensor: Tensor) -> bool:
    """With no offsets, such a tensor is one cloud. Anything else meets a padded batch's checks."""
    return isinstance(tensor, Tensor) and tensor.dim() == 2


def check_offsets(name: str, offsets: Tensor, like: Tensor | None = None) -> None:
    """Their type and shape. Kernels check the values, so that the host never waits for them."""
    check_indices(name, offsets, "B + 1" if like is None else like.shape[0])
    if offsets.shape[0] == 0:
        raise ValueError(f"{name} must have shape (B + 1,), got (0,)")


def refuse_lengths(**lengths: Tensor | None) -> None:
    for name, given in lengths.items():
        if given is not None:
            raise ValueError(
                f"{name} go with padded points of shape (B, N, D); "
                f"packed ones, (P, D), take {name.replace('lengths', 'offsets')}"
            )


def refuse_offsets(**offsets: Tensor | None) -> None:
    for name, given in offsets.items():
        if given is not None:
            raise ValueError(
                f"{name} go with packed points of shape (P, D); "
                f"padded ones, (B, N, D), take {name.replace('offsets', 'lengths')}"
            )

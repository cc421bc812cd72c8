"""DGCNN: Wang et al. 2019, "Dynamic Graph CNN for Learning on Point Clouds"."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from layerzoo.models.base import Levels, Model, check_inputs, level_of, nearest, with_coordinates
from layerzoo.models.heads import JoinedPool, task_head
from layerzoo.models.segmentation import PerPointHead
from layerzoo.nn import EdgeConv
from layerzoo.ops._checks import as_count, as_counts

_SLOPE = 0.2


class DGCNNEncoder(nn.Module):
    """Edge convolutions: the first on a graph of the points, the others of their input features."""

    def __init__(self, in_features: int, widths: Sequence[int], k: int) -> None:
        super().__init__()
        self.in_features = as_count("in_features", in_features)
        self.channels = as_counts("widths", widths)
        self.k = as_count("k", k, 1)
        self.layers = nn.ModuleList(
            EdgeConv(before, after, k, negative_slope=_SLOPE)
            for before, after in pairwise([3 + in_features, *self.channels])
        )

    def forward(
        self, points: Tensor, features: Tensor | None = None, *, offsets: Tensor | None = None
    ) -> Levels:
        check_inputs(points, features, self.in_features, offsets)
        space, features = points, with_coordinates(points, features)
        levels = []
        for layer in self.layers:
            features = layer(points, features, nearest(space, self.k, offsets))
            space = features
            levels.append(level_of(points, features, offsets))
        return levels


class DGCNN(Model):
    """The defaults are the published ModelNet40 network.

    Args:
        k: neighbours of each point, itself included.
        widths: of the edge convolutions.
        embedding: the width that their joined outputs are lifted to before pooling, for
            classification and reconstruction.
        dropout: before the logits; reconstruction has none.
    """

    def __init__(
        self,
        num_classes: int = 40,
        *,
        in_features: int = 0,
        task: str = "classification",
        num_points: int = 1024,
        k: int = 20,
        widths: Sequence[int] = (64, 64, 128, 256),
        embedding: int = 1024,
        dropout: float = 0.5,
    ) -> None:
        encoder = DGCNNEncoder(in_features, widths, k)
        head = task_head(
            task,
            num_classes,
            num_points,
            per_point=partial(PerPointHead, encoder.channels),
            pool=partial(JoinedPool, encoder.channels, embedding, _SLOPE),
            hidden=(512, 256),
            dropout=dropout,
            negative_slope=_SLOPE,
            biased=[1],  # as published
        )
        super().__init__(encoder, head)

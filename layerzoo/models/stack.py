"""A plain stack of any local layer: the model in which to try and compare layers."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from layerzoo.models.base import Level, Model, check_inputs, with_coordinates
from layerzoo.models.heads import JoinedPool, task_head
from layerzoo.models.segmentation import PerPointHead
from layerzoo.nn import NeighborConv
from layerzoo.ops import knn
from layerzoo.ops._checks import as_count, as_counts, check_floats

LayerFactory = Callable[[int, int, int], nn.Module]


class StackEncoder(nn.Module):
    """Local layers one after another, all on one graph of the k nearest points."""

    def __init__(
        self, layer: LayerFactory, widths: Sequence[int], k: int, in_features: int
    ) -> None:
        super().__init__()
        if isinstance(layer, nn.Module) or not callable(layer):
            came = "a built module" if isinstance(layer, nn.Module) else repr(layer)
            raise TypeError(
                "layer must be a class such as layerzoo.nn.EdgeConv, or a function that builds one "
                f"from (in_channels, out_channels, k), got {came}"
            )
        self.channels = as_counts("widths", widths)
        self.k = as_count("k", k, 1)
        self.in_features = as_count("in_features", in_features)
        sizes = pairwise([3 + in_features, *self.channels])
        self.layers = nn.ModuleList(layer(before, after, k) for before, after in sizes)

    def forward(self, points: Tensor, features: Tensor | None = None) -> list[Level]:
        check_inputs(points, features, self.in_features)
        index = knn(points.detach(), points.detach(), self.k).index
        features = with_coordinates(points, features)
        levels = []
        for layer, width in zip(self.layers, self.channels, strict=True):
            features = layer(points, features, index)
            check_floats(f"the result of {type(layer).__name__}", features, *index.shape[:2], width)
            levels.append(Level(points, features))
        return levels


class Stack(Model):
    """Local layers at full resolution, under a head that sees all of their outputs.

    Args:
        layer: called as `layer(in_channels, out_channels, k)` for each of `widths`.
        embedding: the width that the joined outputs are lifted to before pooling, for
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
        layer: LayerFactory = NeighborConv,
        widths: Sequence[int] = (32, 64, 128),
        k: int = 16,
        embedding: int = 256,
        dropout: float = 0.3,
    ) -> None:
        encoder = StackEncoder(layer, widths, k, in_features)
        head = task_head(
            task,
            num_classes,
            num_points,
            per_point=partial(PerPointHead, encoder.channels),
            pool=partial(JoinedPool, encoder.channels, embedding, fused=False),
            hidden=(embedding,),
            dropout=dropout,
        )
        super().__init__(encoder, head)

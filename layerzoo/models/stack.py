"""A plain stack of any local layer: the model in which to try and compare layers."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from layerzoo.models.base import Levels, Model, check_inputs, level_of, nearest, with_coordinates
from layerzoo.models.heads import JoinedPool, task_head
from layerzoo.models.segmentation import PerPointHead
from layerzoo.nn import NeighborConv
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

    def forward(
        self, points: Tensor, features: Tensor | None = None, *, offsets: Tensor | None = None
    ) -> Levels:
        check_inputs(points, features, self.in_features, offsets)
        graph, features = (
            (points, nearest(points, self.k, offsets)),
            with_coordinates(points, features),
        )
        if offsets is not None:  # Its indices are rows, so a layer can take it for one cloud.
            graph, features = (graph[0][None], graph[1][None]), features[None]
        levels = []
        for layer, width in zip(self.layers, self.channels, strict=True):
            features = layer(graph[0], features, graph[1])
            name = f"the result of {type(layer).__name__}"
            check_floats(name, features, *graph[0].shape[:2], width)
            levels.append(level_of(points, features if offsets is None else features[0], offsets))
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
            pool=partial(JoinedPool, encoder.channels, embedding),
            hidden=(embedding,),
            dropout=dropout,
        )
        super().__init__(encoder, head)

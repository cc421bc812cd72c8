"""PointNeXt-S: Qian et al. 2022, "Revisiting PointNet++ with Improved Training and Scaling"."""

from collections.abc import Sequence

from torch import Tensor, nn

from layerzoo.models.base import Levels, Model, check_inputs, level_of, with_coordinates
from layerzoo.models.hierarchy import abstract, hierarchy_head
from layerzoo.nn import SetAbstraction
from layerzoo.nn._shared_mlp import call_linear
from layerzoo.ops._checks import as_count, as_counts, as_positive


class PointNeXtEncoder(nn.Module):
    """A linear stem, then residual stages. One that drops points doubles the width."""

    def __init__(
        self,
        in_features: int,
        width: int,
        strides: Sequence[int],
        radius: float,
        radius_scaling: float,
        k: int,
    ) -> None:
        super().__init__()
        radius = as_positive("radius", radius)
        radius_scaling = as_positive("radius_scaling", radius_scaling)
        self.in_features = as_count("in_features", in_features)
        self.channels = [as_count("width", width, 1)]
        self.stem = nn.Linear(3 + in_features, width)
        self.stages = nn.ModuleList()
        for stride in as_counts("strides", strides):
            before = self.channels[-1]
            self.channels.append(before if stride == 1 else 2 * before)
            self.stages.append(
                SetAbstraction(
                    before,
                    (before, self.channels[-1]),
                    stride=stride,
                    radius=radius,
                    k=k,
                    normalize_offsets=True,
                    residual=True,
                )
            )
            radius *= 1 if stride == 1 else radius_scaling

    def forward(
        self, points: Tensor, features: Tensor | None = None, *, offsets: Tensor | None = None
    ) -> Levels:
        check_inputs(points, features, self.in_features, offsets)
        stem = call_linear(self.stem, with_coordinates(points, features))
        return [level_of(points, stem, offsets), *abstract(self.stages, points, stem, offsets)]


class PointNeXt(Model):
    """The defaults are the published PointNeXt-S for 1024 points.

    Args:
        width: of the stem.
        strides: each stage after the stem keeps one point in this many.
        radius: of the first stage's balls.
        radius_scaling: the radius grows by this factor after each stage that drops points.
        k: points in a ball.
        dropout: before the logits; reconstruction has none.
    """

    def __init__(
        self,
        num_classes: int = 40,
        *,
        in_features: int = 0,
        task: str = "classification",
        num_points: int = 1024,
        width: int = 32,
        strides: Sequence[int] = (2, 2, 2, 2),
        radius: float = 0.15,
        radius_scaling: float = 1.5,
        k: int = 32,
        dropout: float = 0.5,
    ) -> None:
        encoder = PointNeXtEncoder(in_features, width, strides, radius, radius_scaling, k)
        global_widths = [encoder.channels[-1]] * 2
        head = hierarchy_head(
            task, num_classes, num_points, encoder.channels, global_widths, dropout
        )
        super().__init__(encoder, head)

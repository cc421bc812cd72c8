"""PointNet++ with single-scale grouping: Qi et al. 2017, "Deep Hierarchical Feature Learning"."""

from collections.abc import Sequence

from torch import Tensor, nn

from layerzoo.models.base import Levels, Model, check_inputs, level_of, with_coordinates
from layerzoo.models.hierarchy import abstract, hierarchy_head
from layerzoo.nn import SetAbstraction
from layerzoo.ops._checks import as_count, as_counts, as_list, as_positive


class PointNet2Encoder(nn.Module):
    """The first level is the input, coordinates included; each stage adds one."""

    def __init__(
        self,
        in_features: int,
        strides: Sequence[int],
        radii: Sequence[float],
        k: Sequence[int],
        widths: Sequence[Sequence[int]],
        xyz_features: bool,
    ) -> None:
        super().__init__()
        strides, k = as_counts("strides", strides), as_counts("k", k)
        radii = [as_positive("each of radii", radius) for radius in as_list("radii", radii)]
        widths = [as_counts("a stage's widths", mlp) for mlp in as_list("widths", widths)]
        if not len(strides) == len(radii) == len(k) == len(widths):
            raise ValueError(
                "strides, radii, k and widths must have one entry for each stage, got "
                f"{len(strides)}, {len(radii)}, {len(k)} and {len(widths)}"
            )
        self.in_features = as_count("in_features", in_features)
        self.xyz_features = xyz_features
        self.channels = [3 + in_features]
        self.stages = nn.ModuleList()
        before = 3 + in_features if xyz_features else in_features
        for stride, radius, size, mlp in zip(strides, radii, k, widths, strict=True):
            self.stages.append(SetAbstraction(before, mlp, stride=stride, radius=radius, k=size))
            before = mlp[-1]
            self.channels.append(before)

    def forward(
        self, points: Tensor, features: Tensor | None = None, *, offsets: Tensor | None = None
    ) -> Levels:
        check_inputs(points, features, self.in_features, offsets)
        joined = with_coordinates(points, features)
        levels = abstract(self.stages, points, joined if self.xyz_features else features, offsets)
        return [level_of(points, joined, offsets), *levels]


class PointNet2(Model):
    """The defaults are the published ModelNet40 network, for 1024 points.

    Args:
        strides: each stage keeps one point in this many.
        radii: of each stage's balls.
        k: points in each stage's balls.
        widths: of each stage's MLP.
        global_widths: of the MLP over the last stage's points, for classification and
            reconstruction.
        xyz_features: give the first stage absolute coordinates as well as relative ones.
        dropout: before the logits; reconstruction has none.
    """

    def __init__(
        self,
        num_classes: int = 40,
        *,
        in_features: int = 0,
        task: str = "classification",
        num_points: int = 1024,
        strides: Sequence[int] = (2, 4),
        radii: Sequence[float] = (0.2, 0.4),
        k: Sequence[int] = (32, 64),
        widths: Sequence[Sequence[int]] = ((64, 64, 128), (128, 128, 256)),
        global_widths: Sequence[int] = (256, 512, 1024),
        xyz_features: bool = False,
        dropout: float = 0.5,
    ) -> None:
        encoder = PointNet2Encoder(in_features, strides, radii, k, widths, xyz_features)
        head = hierarchy_head(
            task, num_classes, num_points, encoder.channels, global_widths, dropout
        )
        super().__init__(encoder, head)

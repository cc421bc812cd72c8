"""Stands in for `pointnet2_ops`: channel-first features and int32 indices."""

from layerzoo.compat._missing import refuse_other_names
from layerzoo.compat.pointnet2_ops.pointnet2_modules import (
    PointnetFPModule,
    PointnetSAModule,
    PointnetSAModuleMSG,
    build_shared_mlp,
)
from layerzoo.compat.pointnet2_ops.pointnet2_utils import (
    GroupAll,
    QueryAndGroup,
    ball_query,
    furthest_point_sample,
    gather_operation,
    grouping_operation,
    three_interpolate,
    three_nn,
)

__all__ = [
    "GroupAll",
    "PointnetFPModule",
    "PointnetSAModule",
    "PointnetSAModuleMSG",
    "QueryAndGroup",
    "ball_query",
    "build_shared_mlp",
    "furthest_point_sample",
    "gather_operation",
    "grouping_operation",
    "three_interpolate",
    "three_nn",
]
__getattr__ = refuse_other_names("pointnet2_ops")

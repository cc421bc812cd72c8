"""The fused layers as their papers write them: every edge stored, torch's own BatchNorm and max.

Only the searches and the sampling are layerzoo's, so that both versions see the same neighbours.
"""

import copy
import math
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo import nn, ops
from layerzoo.nn._shared_mlp import LinearNorm, Mlp

Module = TypeVar("Module", bound=torch.nn.Module)


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[b, index[b, ...]]`; an empty slot takes an arbitrary row."""
    clouds, points = values.shape[:2]
    starts = torch.arange(clouds, device=index.device).view(-1, *[1] * (index.dim() - 1)) * points
    return values.flatten(0, 1)[index.clamp(min=0) + starts]


def normalize(norm: torch.nn.Module, x: Tensor, counted: Tensor | None = None) -> Tensor:
    """Rows that aren't counted are normalised by the statistics of those that are."""
    if counted is None or not (norm.training and isinstance(norm, torch.nn.BatchNorm1d)):
        return norm(x.flatten(0, -2)).view(x.shape)
    variance, mean = torch.var_mean(x[counted], dim=0, correction=0)
    others = (x - mean) / (variance + norm.eps).sqrt()
    others = others * norm.weight + norm.bias if norm.affine else others
    return others.index_put((counted,), norm(x[counted]))


def masked_max(edges: Tensor, present: Tensor) -> Tensor:
    largest = edges.masked_fill(~present.unsqueeze(-1), -math.inf).max(dim=2).values
    return largest.masked_fill(~present.any(dim=2, keepdim=True), 0)


class PlainLinearNorm(LinearNorm):
    def forward(self, x: Tensor, counted: Tensor | None = None) -> Tensor:
        return self.activation(normalize(self.norm, self.linear(x), counted))


class PlainMlp(Mlp):
    forward = torch.nn.Sequential.forward


class PlainEdgeConv(nn.EdgeConv):
    def forward(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        present = index >= 0
        if present.all():
            edges = normalize(self.norm, self._edges(features, index))
            return self.activation(edges).max(dim=2).values
        edges = self._edges(features, index)
        edges = edges.index_put((present,), self.norm(edges[present]))
        return masked_max(self.activation(edges), present)

    def _edges(self, features: Tensor, index: Tensor) -> Tensor:
        neighbors = take(features, index)
        own = features.unsqueeze(2).expand_as(neighbors)
        return self.linear(torch.cat([neighbors - own, own], dim=-1))


class PlainNeighborPool(nn.NeighborPool):
    def forward(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        offsets = take(points, index) - points.unsqueeze(2)
        counted = (index >= 0).any(dim=2)
        edges = take(self.mlp(features, counted), index) + self.position(offsets)
        return self.activation(normalize(self.norm, masked_max(edges, index >= 0), counted))


class PlainNeighborConv(nn.NeighborConv):
    def forward(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        filled, counted = (index >= 0).unsqueeze(3), (index >= 0).any(dim=2)
        counted = None if counted.all() else counted
        maps = self.maps_activation(normalize(self.maps_norm, self.maps(features), counted))
        neighbors = (take(maps, index) * filled).unflatten(3, (3, -1))
        offsets = (take(points, index) - points.unsqueeze(2)) * filled
        offsets = offsets / (offsets.square().mean((2, 3), keepdim=True) + 1e-12).sqrt()
        taps, slopes = (weight[..., 0].permute(2, 0, 1) for weight in (self.taps, self.slopes))
        convolved = (neighbors * (taps + slopes * offsets.unsqueeze(4))).mean(2).flatten(2)
        mixed = self.mix(torch.cat([convolved, features], dim=2))
        return self.activation(normalize(self.norm, mixed, counted))


class PlainSetAbstraction(nn.SetAbstraction):
    def forward(
        self, points: Tensor, features: Tensor | None = None, *, sampled: bool = False
    ) -> tuple[Tensor, Tensor]:
        features = points[..., :0] if features is None else features
        if self.radius is None:
            groups = torch.cat([points, features], dim=-1).unsqueeze(1)
            return torch.zeros_like(points[:, :1]), self.mlp(groups).max(dim=2).values

        chosen = torch.arange(points.shape[1], device=points.device).expand(points.shape[:2])
        if self.stride > 1:
            chosen = ops.farthest_point_sample(points, math.ceil(points.shape[1] / self.stride))
        centers = take(points, chosen)
        index = ops.ball_query(centers, points, self.radius, self.k).index
        index = index.where(index >= 0, index[..., :1])
        offsets = take(points, index) - centers.unsqueeze(2)
        if self.normalize_offsets:
            offsets = offsets / self.radius
        pooled = self.mlp(torch.cat([offsets, take(features, index)], dim=-1)).max(dim=2).values
        if self.skip is not None:
            pooled = self.activation(pooled + self.skip(take(features, chosen)))
        return centers, pooled


class PlainFeaturePropagation(nn.FeaturePropagation):
    def forward(
        self,
        points: Tensor,
        features: Tensor | None,
        coarse_points: Tensor,
        coarse_features: Tensor,
    ) -> Tensor:
        distances = (points.unsqueeze(2) - coarse_points.unsqueeze(1)).norm(dim=-1)
        nearest = distances.topk(min(self.k, coarse_points.shape[1]), largest=False)
        weights = F.normalize(1 / (nearest.values**self.power + 1e-8), p=1, dim=-1)
        joined = (take(coarse_features, nearest.indices) * weights.unsqueeze(-1)).sum(dim=2)
        return self.mlp(joined if features is None else torch.cat([features, joined], dim=-1))


_TWINS = {
    twin.__base__: twin
    for twin in (
        PlainLinearNorm,
        PlainMlp,
        PlainNeighborConv,
        PlainEdgeConv,
        PlainNeighborPool,
        PlainSetAbstraction,
        PlainFeaturePropagation,
    )
}


def as_plain(module: Module) -> Module:
    """A copy of `module`, weights included, in which each fused layer is its plain twin."""
    twin = copy.deepcopy(module)
    for child in twin.modules():
        child.__class__ = _TWINS.get(type(child), type(child))
    return twin

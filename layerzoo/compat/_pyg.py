"""Serves the operators of pyg-lib that PyG's point-cloud functions call."""

import importlib
from typing import Any

import torch
from torch import Tensor

from layerzoo.compat import _cluster, torch_cluster
from layerzoo.ops._checks import as_radius
from layerzoo.ops.batch_vector import fake_edges, fake_samples

_LIBRARY = torch.library.Library("pyg", "FRAGMENT")
_served: set[str] = set()


def serve() -> bool:
    """Defines those that no pyg-lib has, and tells PyG of them. False if it has them all."""
    abilities = importlib.import_module("torch_geometric.typing")  # loads pyg-lib, if there is one
    for name, (arguments, *implementation) in _OPERATORS.items():
        if not hasattr(torch.ops.pyg, name):
            _cluster.define_opaque(_LIBRARY, f"{name}({arguments}) -> Tensor", *implementation)
            _served.add(name)
            if hasattr(abilities, flag := f"WITH_{name.upper()}"):
                setattr(abilities, flag, True)
    return bool(_served)


def _knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    return _cluster.edges_by_pointers(x, y, ptr_x, ptr_y, k, cosine=cosine)


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    k, r = max_num_neighbors, as_radius(r)
    return _cluster.edges_by_pointers(x, y, ptr_x, ptr_y, k, r, skip_self=ignore_same_index)


def _nearest(
    x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None
) -> Tensor:
    return _cluster.only_neighbors(_cluster.edges_by_pointers(y, x, ptr_y, ptr_x, 1), x)


def _fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    return _cluster.samples(src, None, None, ptr, ratio, random_start)


_CLOUDS = "Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None"
# Each name's arguments, kernel, fake kernel and tags.
_OPERATORS: dict[str, tuple[Any, ...]] = {
    "knn": (f"{_CLOUDS}, int k=1, bool cosine=False, int num_workers=1", _knn, fake_edges),
    "radius": (
        f"{_CLOUDS}, float r=1.0, int max_num_neighbors=32, int num_workers=1, "
        "bool ignore_same_index=False",
        _radius,
        fake_edges,
    ),
    "nearest": (_CLOUDS, _nearest, _cluster.fake_row_numbers),
    "fps": (
        "Tensor src, Tensor ptr, float ratio=0.5, bool random_start=True",
        _fps,
        fake_samples,
        torch.Tag.nondeterministic_seeded,
    ),
    "grid_cluster": (
        "Tensor pos, Tensor size, Tensor? start=None, Tensor? end=None",
        torch_cluster.grid_cluster,
        _cluster.fake_row_numbers,
    ),
}

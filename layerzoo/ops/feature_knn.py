"""The search behind `knn` for points of many dimensions, where no spatial index helps."""

from layerzoo.ops._registry import define
from layerzoo.ops._search import fake_neighbors
from layerzoo.reference import knn as reference
from layerzoo.reference.common import widen

# Takes clouds of one float type, half types too, and returns results that carry no gradient.
feature_knn = define(
    "feature_knn(Tensor query, Tensor points, SymInt k, Tensor? query_lengths, Tensor? lengths, "
    "bool exclude_self) -> (Tensor, Tensor)",
    library="feature_knn",
    reference=reference.knn,
    fake=lambda query, points, k, *_: fake_neighbors(widen(query), k),
    per_cloud=True,
)
feature_knn_rows = define(
    "feature_knn_rows(Tensor query, Tensor points, Tensor query_offsets, Tensor offsets, SymInt k, "
    "bool exclude_self) -> (Tensor, Tensor)",
    library="feature_knn",
    reference=reference.feature_knn_rows,
    fake=lambda query, points, query_offsets, offsets, k, _: fake_neighbors(widen(query), k),
)

import torch

from layerzoo.compat._missing import refuse_other_names
from layerzoo.compat.spconv.pytorch.core import SparseConvTensor
from layerzoo.ops import reduce_by_index

__getattr__ = refuse_other_names("spconv.pytorch.functional")


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum over the sorted union of the cells.

    An `indice_dict` stays only if its tensor has these very rows: its pairs name rows.
    """
    layouts = [(x.batch_size, x.spatial_shape, x.features.shape[1]) for x in tens]
    if any(layout != layouts[0] for layout in layouts):
        raise ValueError(f"the tensors must agree in batch size, shape and channels, got {layouts}")
    indices, rows = torch.cat([x.indices for x in tens]).unique(dim=0, return_inverse=True)
    features = reduce_by_index(torch.cat([x.features for x in tens]), rows, len(indices))
    kept = next((x.indice_dict for x in tens if x.indices.equal(indices)), None)
    first = tens[0]
    return SparseConvTensor(
        features, indices, first.spatial_shape, first.batch_size, indice_dict=kept
    )

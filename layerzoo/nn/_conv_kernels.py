"""The bare kernels of convolution and BatchNorm, for nodes that have checked their arguments."""

import torch

import layerzoo.ops._batch_norm_act
import layerzoo.ops.convolve  # noqa: F401 (these two define the ops)

convolve = torch.ops.layerzoo.convolve_neighbors.default._op
correlate = torch.ops.layerzoo.correlate_neighbors.default._op
train = torch.ops.layerzoo._norm_act_train.default._op
differentiate = torch.ops.layerzoo._norm_act_gradient.default._op

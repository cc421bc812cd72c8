"""Two ranks with SyncBatchNorm must act as one rank with the whole batch."""

import datetime

import pytest
import torch
import torch.distributed as dist
from support.plain_layers import as_plain
from support.twins import unsettle

from layerzoo import nn, ops

SHARES = slice(0, 1), slice(1, 4)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.edges = nn.EdgeConv(3, 8, 5)
        self.stage = nn.SetAbstraction(8, [8, 8, 8], stride=2, radius=0.4, k=6)

    def forward(self, points, index):
        return self.stage(points, self.edges(points, points + 10, index))[1]


def outcome(network, points, index, upstream):
    result = network(points, index)
    gradients = torch.autograd.grad(result, list(network.parameters()), upstream)
    return result, gradients, list(network.buffers())


def compare_on_rank(rank, store, device):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    torch.manual_seed(0)
    network = unsettle(Network()).to(device, torch.float64)
    points, upstream = (
        torch.rand(shape).to(device, torch.float64) for shape in [(4, 30, 3), (4, 15, 8)]
    )
    index = ops.knn(points, points, 5).index
    index[0, :, 3:] = -1
    result, gradients, buffers = outcome(as_plain(network), points, index, upstream)

    network = torch.nn.SyncBatchNorm.convert_sync_batchnorm(network)
    found = outcome(network, *(x[SHARES[rank]] for x in (points, index, upstream)))
    summed = [gradient.contiguous() for gradient in found[1]]
    for gradient in summed:
        dist.all_reduce(gradient)
    dist.destroy_process_group()
    torch.testing.assert_close(
        (found[0], summed, found[2]), (result[SHARES[rank]], gradients, buffers)
    )


@pytest.mark.slow
def test_uneven_ranks_share_their_statistics(device, tmp_path):
    torch.multiprocessing.spawn(compare_on_rank, ((tmp_path / "store").as_uri(), device), nprocs=2)


def test_sync_batch_norm_alone_is_batch_norm(device):
    network, points = unsettle(Network()).to(device), torch.rand(2, 30, 3, device=device)
    index = ops.knn(points, points, 5).index
    expected = network(points, index)
    network = torch.nn.SyncBatchNorm.convert_sync_batchnorm(network)
    assert isinstance(network.edges.norm, torch.nn.SyncBatchNorm)
    torch.testing.assert_close(network(points, index), expected)

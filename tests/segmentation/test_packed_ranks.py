"""Two ranks with packed batches of different sizes act as one rank with both."""

import functools
import os
import socket

import lightning
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from support.scene_networks import packed_batch, without_randomness
from torch.nn.parallel import DistributedDataParallel

from layerzoo.data import IGNORE, PackedBatch
from layerzoo.nn import CrossEntropyLoss
from layerzoo.tasks import Segmentation


def clouds(first, stop):
    torch.manual_seed(0)
    points, features, offsets = packed_batch([40, 200, 0, 90])
    labels = torch.randint(3, (len(points),)).masked_fill(torch.rand(len(points)) < 0.2, IGNORE)
    rows, own = slice(offsets[first], offsets[stop]), offsets[first : stop + 1] - offsets[first]
    return PackedBatch(points[rows].double(), labels[rows], own, features[rows])


class Synchronised(DDPStrategy):
    """torch's DDP refuses SyncBatchNorm on a CPU, where ours works, so it comes in afterwards."""

    def configure_ddp(self):
        super().configure_ddp()
        assert isinstance(self.model, DistributedDataParallel)
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(self.lightning_module.model)


def weights_after_a_step(batch, device, **ranks):
    torch.manual_seed(0)
    loss = CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 5.0]))
    optimizer = functools.partial(torch.optim.SGD, lr=1)
    task = Segmentation(without_randomness("spunet"), loss=loss, optimizer=optimizer)
    trainer = lightning.Trainer(
        accelerator=device.type, precision="64-true", max_steps=1, barebones=True, **ranks
    )
    trainer.fit(task, iter([batch]))
    return task.model.cpu().state_dict()


def compare_on_rank(rank, port, device, expected):
    os.environ.update(MASTER_PORT=str(port), NODE_RANK=str(rank), LOCAL_RANK="0")
    strategy = Synchronised(
        process_group_backend="gloo", cluster_environment=LightningEnvironment()
    )
    batch = clouds(*[(0, 1), (1, 4)][rank])
    found = weights_after_a_step(batch, device, devices=1, num_nodes=2, strategy=strategy)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.slow
def test_two_ranks_give_one_ranks_gradients(device):
    expected = weights_after_a_step(clouds(0, 4), device, devices=1)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(compare_on_rank, (port, device, expected), nprocs=2)

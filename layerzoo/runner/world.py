"""Which ranks a run has, and who starts them: layerzoo, torchrun or SLURM."""

import os
import socket
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from layerzoo.errors import UserError


@dataclass(frozen=True)
class World:
    """One rank's place in a run."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = "127.0.0.1"
    port: int = 0

    def variables(self) -> dict[str, str]:
        """As torchrun sets them, which tells Lightning of ranks that are already running."""
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
        values = dict(
            zip(names, astuple(self), strict=True), GROUP_RANK=self.rank // self.local_size
        )
        return {name: str(value) for name, value in values.items()}


def local_ranks(trainer: Mapping[str, Any]) -> list[World]:
    """The ranks that this process answers for: itself, or those that it has to start."""
    devices, nodes = _device_count(trainer), trainer["num_nodes"]
    node, meeting_point = os.environ.get("NODE_RANK"), None
    if started := _started_elsewhere(nodes):
        starter, world = started
        if starter == "torchrun" or world.local_size > 1:
            if trainer["devices"] not in (1, "auto", -1) and devices != world.local_size:
                raise UserError(
                    f"trainer.devices={trainer['devices']}, but {starter} started "
                    f"{world.local_size} processes on this node. Make them equal, or leave "
                    "trainer.devices out."
                )
            return [world]
        nodes, node, meeting_point = world.size, str(world.rank), (world.address, world.port)

    if nodes == 1:
        first, meeting_point = 0, ("127.0.0.1", _free_port())
    elif node is None:
        raise UserError(
            f"trainer.num_nodes={nodes} needs a process on each node. Start them with torchrun or "
            "srun, or set NODE_RANK, MASTER_ADDR and MASTER_PORT."
        )
    else:
        first, meeting_point = int(node) * devices, meeting_point or given_meeting_point()
    return [World(first + i, nodes * devices, i, devices, *meeting_point) for i in range(devices)]


def _device_count(trainer: Mapping[str, Any]) -> int:
    devices = trainer["devices"]
    if type(devices) is int and devices > 0:
        return devices
    if isinstance(devices, list) and devices and all(type(d) is int and d >= 0 for d in devices):
        return len(devices)
    if devices in ("auto", -1):
        import torch

        return 1 if trainer["accelerator"] == "cpu" else max(1, torch.cuda.device_count())
    raise UserError(
        "trainer.devices must be a positive number, a list of GPUs such as [0,2], or auto; "
        f"got {devices!r}."
    )


def given_meeting_point() -> tuple[str, int]:
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError("Set MASTER_ADDR and MASTER_PORT to the first node's name and a free port.")
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def _started_elsewhere(nodes: int) -> tuple[str, World] | None:
    # Lightning takes seconds to import, which a process that only starts the ranks is spared.
    counts = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SUBMITIT_LOCAL_NTASKS")
    if "LOCAL_RANK" not in os.environ and all(os.environ.get(name, "1") == "1" for name in counts):
        return None
    from layerzoo.runner.clusters import detect

    return detect(nodes)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

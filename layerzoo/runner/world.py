"""Which ranks a run has, and who starts them: layerzoo, torchrun, SLURM or submitit."""

import os
import re
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from layerzoo.errors import UserError

_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"


class World(NamedTuple):
    """One rank's place in a run."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    port: int

    def variables(self) -> dict[str, str]:
        """As torchrun sets them, which tells Lightning of ranks that are already running."""
        node = str(self.rank // self.local_size)
        return dict(zip(_VARIABLES, map(str, self), strict=True), GROUP_RANK=node)


def local_ranks(trainer: Mapping[str, Any]) -> list[World]:
    """The ranks that this process answers for: itself, or those that it has to start."""
    devices, nodes = _device_count(trainer), trainer["num_nodes"]
    starter, world = started_by(nodes) or (None, None)
    if world and (starter == "torchrun" or world.local_size > 1):
        if trainer["devices"] not in (1, "auto", -1) and devices != world.local_size:
            raise UserError(
                f"trainer.devices={trainer['devices']}, but {starter} started {world.local_size} "
                "processes on this node. Make them equal, or leave trainer.devices out."
            )
        return [world]
    if world:
        node, nodes, meeting_point = world.rank, world.size, (world.address, world.port)
    elif nodes == 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            node, meeting_point = 0, probe.getsockname()
    elif "NODE_RANK" in os.environ:
        node, meeting_point = int(os.environ["NODE_RANK"]), _given_meeting_point()
    else:
        raise UserError(
            f"trainer.num_nodes={nodes} needs a process on each node. Start them with torchrun or "
            "srun, or set NODE_RANK, MASTER_ADDR and MASTER_PORT."
        )
    first = node * devices
    return [World(first + i, nodes * devices, i, devices, *meeting_point) for i in range(devices)]


def started_by(nodes: int = 1) -> tuple[str, World] | None:
    """Who started this process as one of several, and its place."""
    env, size = os.environ, int(_slurm("STEP_NUM_TASKS", "NTASKS") or 1)
    tasks = int(env.get("SUBMITIT_LOCAL_NTASKS", 1))
    if "LOCAL_RANK" not in env and size == tasks == 1:
        return None
    # Lightning takes seconds to import, which a process that only starts the ranks is spared.
    from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

    if {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= env.keys():
        torchrun = TorchElasticEnvironment()
        ranks = torchrun.global_rank(), torchrun.world_size(), torchrun.local_rank()
        local_size = int(env.get("LOCAL_WORLD_SIZE", torchrun.world_size() // nodes))
        return "torchrun", World(*ranks, local_size, *_given_meeting_point())
    if tasks > 1:
        rank, port = int(env["SUBMITIT_LOCAL_GLOBALID"]), _port(int(env["SUBMITIT_LOCAL_JOB_ID"]))
        return "submitit", World(rank, tasks, rank, tasks, "127.0.0.1", port)
    # A step's variables come first: Lightning knows no `srun` inside `salloc`, nor two in a job.
    is_task = _slurm("STEP_NUM_TASKS") or (_slurm("PROCID") and SLURMEnvironment.detect())
    if size == 1 or not is_task:
        return None
    nodes = int(_slurm("STEP_NUM_NODES", "NNODES") or nodes)
    spread = re.sub(r"\(x\d+\)", "", _slurm("STEP_TASKS_PER_NODE", "TASKS_PER_NODE"))
    if size % nodes or len(set(spread.split(","))) > 1:
        raise UserError(
            f"{size} tasks aren't spread evenly over {nodes} nodes. Use --ntasks-per-node."
        )
    hosts = _slurm("STEP_NODELIST", "NODELIST") or "127.0.0.1"
    address = env.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(hosts)
    port = _port(int(_slurm("JOB_ID") or 0) + 997 * int(_slurm("STEP_ID") or 0))
    rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
    return "SLURM", World(rank, size, local_rank, size // nodes, address, port)


def _slurm(*names: str) -> str:
    """The first of these variables that is set."""
    return next(filter(None, (os.environ.get(f"SLURM_{name}") for name in names)), "")


def _port(job: int) -> int:
    return int(os.environ.get("MASTER_PORT", 15000 + job % 10000))


def _given_meeting_point() -> tuple[str, int]:
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError("Set MASTER_ADDR and MASTER_PORT to the first node's name and a free port.")
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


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

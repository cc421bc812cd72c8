"""Which ranks a run has, and who starts them: layerzoo, torchrun or SLURM."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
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


def local_ranks(trainer: Mapping[str, Any], env: Mapping[str, str] = os.environ) -> list[World]:
    """The ranks that this process answers for: itself, or those that it has to start."""
    devices = _device_count(trainer)
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= env.keys():
        size = int(env["WORLD_SIZE"])
        local_size = int(env.get("LOCAL_WORLD_SIZE", size // trainer["num_nodes"]))
        place = int(env["RANK"]), size, int(env["LOCAL_RANK"]), local_size
        return [_started_by("torchrun", trainer, devices, World(*place, *_meeting_point(env)))]

    nodes, node = trainer["num_nodes"], env.get("NODE_RANK")
    if int(env.get("SLURM_NTASKS", 1)) > 1 and _is_slurm_task(env):
        tasks, nodes = int(env["SLURM_NTASKS"]), int(env.get("SLURM_NNODES", nodes))
        env = {**_slurm_meeting_point(env), **env}
        if tasks % nodes:
            raise UserError(
                f"{tasks} tasks don't divide over {nodes} nodes. Use --ntasks-per-node."
            )
        if tasks > nodes:
            place = int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]), tasks // nodes
            return [_started_by("SLURM", trainer, devices, World(*place, *_meeting_point(env)))]
        node = env["SLURM_PROCID"]

    if nodes == 1:
        first, meeting_point = 0, ("127.0.0.1", _free_port())
    elif node is None:
        raise UserError(
            f"trainer.num_nodes={nodes} needs a process on each node. Start them with torchrun or "
            "srun, or set NODE_RANK, MASTER_ADDR and MASTER_PORT."
        )
    else:
        first, meeting_point = int(node) * devices, _meeting_point(env)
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


def _started_by(starter: str, trainer: Mapping[str, Any], devices: int, world: World) -> World:
    if trainer["devices"] not in (1, "auto", -1) and devices != world.local_size:
        raise UserError(
            f"trainer.devices={trainer['devices']}, but {starter} started {world.local_size} "
            "processes on this node. Make them equal, or leave trainer.devices out."
        )
    return world


def _meeting_point(env: Mapping[str, str]) -> tuple[str, int]:
    if not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        raise UserError("Set MASTER_ADDR and MASTER_PORT to the first node's name and a free port.")
    return env["MASTER_ADDR"], int(env["MASTER_PORT"])


def _is_slurm_task(env: Mapping[str, str]) -> bool:
    # The shell of an interactive allocation has the job's variables, but is alone.
    return "SLURM_PROCID" in env and env.get("SLURM_JOB_NAME") not in ("bash", "interactive")


def _slurm_meeting_point(env: Mapping[str, str]) -> dict[str, str]:
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # gpu[03-05,09] is gpu03
    job, step = int(env.get("SLURM_JOB_ID", 0)), int(env.get("SLURM_STEP_ID", 0))
    return {"MASTER_ADDR": first, "MASTER_PORT": str(15000 + (job + 997 * step) % 10000)}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

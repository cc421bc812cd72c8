"""Reads this process's place among ranks that torchrun, SLURM or submitit has started."""

import os
import re

from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from layerzoo.errors import UserError
from layerzoo.runner.world import World, given_meeting_point


class SlurmStep(SLURMEnvironment):
    """Also knows `srun` inside `salloc`, and several steps of one job, and takes `--ntasks`."""

    def __init__(self) -> None:
        self.auto_requeue = False

    @staticmethod
    def detect() -> bool:
        in_step = "SLURM_STEP_NUM_TASKS" in os.environ
        return in_step or ("SLURM_PROCID" in os.environ and SLURMEnvironment.detect())

    @property
    def main_address(self) -> str:
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get(
            "SLURM_NODELIST", "127.0.0.1"
        )
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(nodes)

    @property
    def main_port(self) -> int:
        job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
        return int(os.environ.get("MASTER_PORT", 15000 + (job + 997 * step) % 10000))

    def world_size(self) -> int:
        return int(os.environ.get("SLURM_STEP_NUM_TASKS") or super().world_size())

    def local_size(self, nodes: int) -> int:
        env, tasks = os.environ, self.world_size()
        nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES") or nodes)
        spread = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE", "")
        if tasks % nodes or len(set(re.sub(r"\(x\d+\)", "", spread).split(","))) > 1:
            raise UserError(
                f"{tasks} tasks aren't spread evenly over {nodes} nodes. Use --ntasks-per-node."
            )
        return tasks // nodes


def detect(nodes: int) -> tuple[str, World] | None:
    """Who started this process as one of several, and its place."""
    env = os.environ
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= env.keys():
        given_meeting_point()  # or Lightning would make one up
        torchrun = TorchElasticEnvironment()
        local_size = int(env.get("LOCAL_WORLD_SIZE", torchrun.world_size() // nodes))
        return "torchrun", _place(torchrun, local_size)
    if (size := int(env.get("SUBMITIT_LOCAL_NTASKS", 1))) > 1:
        rank = int(env["SUBMITIT_LOCAL_GLOBALID"])
        port = int(env.get("MASTER_PORT", 15000 + int(env["SUBMITIT_LOCAL_JOB_ID"]) % 10000))
        return "submitit", World(rank, size, rank, size, port=port)
    if SlurmStep.detect() and (slurm := SlurmStep()).world_size() > 1:
        return "SLURM", _place(slurm, slurm.local_size(nodes))
    return None


def _place(cluster: TorchElasticEnvironment | SlurmStep, local_size: int) -> World:
    ranks = cluster.global_rank(), cluster.world_size(), cluster.local_rank(), local_size
    return World(*ranks, cluster.main_address, cluster.main_port)

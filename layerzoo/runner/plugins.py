"""The Lightning plugins for layerzoo's checkpoints and ranks."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO

from layerzoo.checkpoint import read_checkpoint, write_checkpoint
from layerzoo.runner.world import World


class AtomicCheckpoints(TorchCheckpointIO):
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        write_checkpoint(Path(path), checkpoint)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(path).contents


class RunningRanks(LightningEnvironment):
    """Tells Lightning of ranks that are already running, whoever started them."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self._world.size

    def global_rank(self) -> int:
        return self._world.rank

    def local_rank(self) -> int:
        return self._world.local_rank

    def node_rank(self) -> int:
        return self._world.rank // self._world.local_size

    def teardown(self) -> None:
        """The launcher's WORLD_SIZE stays set."""

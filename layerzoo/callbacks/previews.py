"""A picture of input clouds beside their reconstructions."""

import itertools
import math
import os
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from layerzoo.storage import png_of, write_atomically
from layerzoo.tasks import Reconstruction

_PAIRS = 16
_PAIRS_A_ROW = 4


class Previews(Callback):
    """Draws test clouds beside their reconstructions, as `folder`/reconstructions.png."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._path = Path(folder, "reconstructions.png")

    def on_test_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._seen, self._stride = 0, 1

    def on_test_batch_end(
        self, trainer: Trainer, task: Any, outputs: Any, batch: Any, *_: Any
    ) -> None:
        """Keeps pairs spread evenly over a pass of unknown length, since sets are often sorted."""
        if isinstance(task, Reconstruction) and outputs and trainer.is_global_zero:
            clouds = task.as_batch(batch).clouds(outputs["output"])
            for rebuilt, cloud in itertools.islice(clouds, len(outputs["output"])):
                if self._seen % self._stride == 0:
                    self._pairs.append((cloud.points[0].clone(), rebuilt[0].clone()))
                if len(self._pairs) == 2 * _PAIRS:
                    self._pairs, self._stride = self._pairs[::2], 2 * self._stride
                self._seen += 1

    def on_test_end(self, trainer: Trainer, task: LightningModule) -> None:
        if count := min(_PAIRS, len(self._pairs)):
            pairs = [self._pairs[place * len(self._pairs) // count] for place in range(count)]
            geometry = getattr(getattr(trainer, "datamodule", None), "geometry", None)
            write_atomically(self._path, _picture(pairs, geometry.up_axis if geometry else "z"))


def _picture(pairs: list[tuple[Tensor, Tensor]], up_axis: str) -> bytes:
    from matplotlib.figure import Figure

    rows, columns = math.ceil(len(pairs) / _PAIRS_A_ROW), 2 * min(len(pairs), _PAIRS_A_ROW)
    figure = Figure(figsize=(2 * columns, 2.2 * rows))
    figure.subplots_adjust(0, 0, 1, 1 - 0.12 / rows, wspace=0, hspace=0.1)
    for place, pair in enumerate(pairs):
        # Both share the input's frame, so that a wrong size or position shows.
        low, high = pair[0].float().aminmax(dim=0)
        reach = 0.56 * float((high - low).max()) or 1.0
        for side, (cloud, title) in enumerate(zip(pair, ("input", "reconstruction"), strict=True)):
            axes: Any = figure.add_subplot(rows, columns, 2 * place + side + 1, projection="3d")
            points = ((cloud - (low + high) / 2) / reach).cpu().numpy()
            axes.scatter(*points.T, s=min(4000 / len(cloud), 12), color=f"C{side}", linewidths=0)
            axes.view_init(25, -55, vertical_axis=up_axis)
            axes.set_proj_type("ortho")
            axes.set_box_aspect((1, 1, 1), zoom=1.7)
            axes.set(xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1))
            axes.set_title(title if place < _PAIRS_A_ROW else "")
            axes.set_axis_off()
    return png_of(figure, dpi=100)

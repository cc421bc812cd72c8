"""Numbers for a cloud, or for each of its points."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from layerzoo.data.batches import AnyBatch, Batch
from layerzoo.errors import UserError
from layerzoo.tasks.task import Task

_MOST_NUMBERS_LISTED = 8


class Regression(Task):
    """Predictions of the targets' shape, by default under the mean squared error.

    Build a model of the zoo with `num_classes` set to the number of outputs, and with
    `task="segmentation"` for outputs at each point. The scores are `mae` and `rmse`, in which
    each cloud weighs the same.
    """

    kind: ClassVar[str] = "regression"
    score_names: ClassVar[tuple[str, ...]] = ("loss", "mae", "rmse")

    def default_loss(self) -> nn.Module:
        return nn.MSELoss()

    def objective(self, prediction: Tensor, batch: AnyBatch) -> Tensor:
        return self.loss(*_paired(prediction, batch))

    def measure(self, prediction: Tensor, batch: Batch) -> dict[str, Tensor]:
        errors = torch.sub(*_paired(prediction, batch)).reshape(batch.num_clouds, -1)
        return {"mae": errors.abs().mean(dim=1), "mse": errors.square().mean(dim=1)}

    def describe_samples(self, prediction: Tensor, batch: Batch) -> dict[str, Tensor]:
        pair = [part.reshape(batch.num_clouds, -1) for part in _paired(prediction, batch)]
        if batch.labels_per_point or pair[0].shape[1] > _MOST_NUMBERS_LISTED:
            return {}
        return {
            f"{name}_{number}": column
            for name, values in zip(("predicted", "target"), pair, strict=True)
            for number, column in enumerate(values.T)
        }

    def scores(self, totals: dict[str, Tensor]) -> dict[str, Any]:
        scores = super().scores(totals)
        if "mse" in scores:
            scores["rmse"] = scores.pop("mse") ** 0.5
        return scores

    def combine_votes(self, predictions: Iterable[Tensor]) -> Tensor:
        geometry = self.trainer.datamodule.geometry  # type: ignore[attr-defined]
        if geometry.target_kind != "values":
            raise UserError(f"votes can't average {geometry.target_kind}, which turn with a cloud.")
        return torch.stack(list(predictions)).mean(dim=0)


def _paired(prediction: Tensor, batch: AnyBatch) -> tuple[Tensor, Tensor]:
    target = batch.labels
    if prediction.shape not in (target.shape, (*target.shape, 1)):
        raise UserError(
            f"The model must return the targets' shape {tuple(target.shape)}, got "
            f"{tuple(prediction.shape)}."
        )
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    return prediction.reshape(target.shape).to(dtype), target.to(dtype)

"""Segmentation with a benchmark's own score beside the usual ones."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from layerzoo.data.batches import IGNORE, Batch
from layerzoo.data.shapenet_part import CATEGORY_OF_PART, PARTS
from layerzoo.errors import UserError
from layerzoo.tasks.segmentation import Segmentation


class AllClassSegmentation(Segmentation):
    """Adds `all_class_iou`, the score of SemanticKITTI and S3DIS: an absent class counts as 0."""

    score_names: ClassVar[tuple[str, ...]] = (*Segmentation.score_names, "all_class_iou")

    def scores(self, totals: dict[str, Tensor]) -> dict[str, Any]:
        scores = super().scores(totals)
        return {**scores, "all_class_iou": sum(scores["iou"].values()) / len(totals["confusion"])}


class PartSegmentation(Segmentation):
    """Adds ShapeNetPart's `instance_iou`, a mean over shapes, and `category_iou`, over categories.

    A shape's IoU is the mean over its category's parts, where one that is neither present nor
    predicted counts as 1.
    """

    monitor: ClassVar[str] = "val/instance_iou"
    score_names: ClassVar[tuple[str, ...]] = (
        *Segmentation.score_names,
        "instance_iou",
        "category_iou",
    )

    def measure(self, prediction: Tensor, batch: Batch) -> dict[str, Tensor]:
        categories = batch.labels.new_tensor(CATEGORY_OF_PART)
        if prediction.shape[-1] != len(categories):
            raise UserError(
                f"PartSegmentation scores ShapeNetPart's {len(categories)} parts, but there are "
                f"{prediction.shape[-1]} classes. Use task=segmentation."
            )
        parts, labels = (
            torch.arange(len(categories), device=categories.device),
            batch.labels[..., None],
        )
        true = labels == parts
        predicted = (prediction.argmax(dim=-1, keepdim=True) == parts) & (labels != IGNORE)
        union = (true | predicted).sum(dim=1)
        iou = ((true & predicted).sum(dim=1) / union).where(union > 0, 1)
        category = categories[batch.labels.amax(dim=1)]
        own = categories == category[:, None]
        shapes = (iou * own).sum(dim=1) / own.sum(dim=1)
        for number, name in enumerate(PARTS):
            self.totals.average(f"category/{name}", shapes, category == number)
        return {**super().measure(prediction, batch), "instance_iou": shapes}

    def scores(self, totals: dict[str, Tensor]) -> dict[str, Any]:
        means = torch.stack([totals.pop(f"category/{name}") for name in PARTS])
        return {**super().scores(totals), "category_iou": float(means.nanmean())}

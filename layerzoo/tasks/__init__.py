"""LightningModules: a model, a loss, scores and an optimizer, for any `lightning.Trainer`."""

from layerzoo.tasks.benchmarks import AllClassSegmentation, PartSegmentation
from layerzoo.tasks.classification import Classification
from layerzoo.tasks.optimization import ParameterGroups
from layerzoo.tasks.reconstruction import Reconstruction
from layerzoo.tasks.regression import Regression
from layerzoo.tasks.schedule import Cosine, Schedule
from layerzoo.tasks.segmentation import Segmentation
from layerzoo.tasks.task import Task

__all__ = [
    "AllClassSegmentation",
    "Classification",
    "Cosine",
    "ParameterGroups",
    "PartSegmentation",
    "Reconstruction",
    "Regression",
    "Schedule",
    "Segmentation",
    "Task",
]

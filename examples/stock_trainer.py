"""layerzoo's task and data in a stock Lightning Trainer. Its argument is the number of epochs."""

import sys

import lightning
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import random_split

import layerzoo
from layerzoo.callbacks import CudaGraphs
from layerzoo.data import CloudDataModule, Rotate, load_shapes
from layerzoo.models import Stack
from layerzoo.tasks import Classification

lightning.seed_everything(0)
splits = load_shapes(num_points=64, train_size=640, test_size=100)
splits.train, splits.val = random_split(splits.train, [0.9, 0.1])
data = CloudDataModule(splits, batch_size=32, transforms=[Rotate()])
task = Classification(Stack(num_classes=10, widths=[16, 32]), class_names=splits.class_names)

best = ModelCheckpoint(monitor="val/accuracy", mode="max")
trainer = lightning.Trainer(
    max_epochs=int(sys.argv[1]) if sys.argv[1:] else 10,
    callbacks=[CudaGraphs(), EarlyStopping("val/accuracy", mode="max"), best],
)
trainer.fit(task, data)
trainer.test(task, data, ckpt_path="best")

model = layerzoo.load_model(best.best_model_path)  # `layerzoo evaluate` and `predict` take it too

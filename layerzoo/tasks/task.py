"""The LightningModule that every task extends."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from layerzoo.data.batches import AnyBatch, Batch, PackedBatch, to_batch
from layerzoo.data.bounds import Bounds, clamped
from layerzoo.data.scenes.preprocessing import Preprocessing
from layerzoo.errors import UserError
from layerzoo.scores import mode_of
from layerzoo.tasks.optimization import ParameterGroups
from layerzoo.tasks.repeats import Repeats
from layerzoo.tasks.restorable import Restorable
from layerzoo.tasks.schedule import Cosine, Schedule
from layerzoo.tasks.totals import Totals

Step = Callable[[Any], tuple[Tensor, dict[str, Tensor], dict[str, Any]]]


class Task(Restorable):
    """A model, a loss, scores and an optimizer. Extend it through `objective` and `measure`.

    A batch is a `Batch`, a `PackedBatch`, `(points, labels[, features])` or a mapping with those
    keys. The model is called as `model(points[, features][, offsets=offsets])`. It returns its
    prediction, or a mapping with that as `output`, perhaps a `loss` to add, and anything else,
    which callbacks get as the step's `outputs`.

    The task logs `train/loss`, `val/loss`, `test/loss` and its scores beside them. Scores count
    each sample once, on any number of ranks and with any batch size; several loaders count as one.

    Args:
        loss: by default the task's usual one.
        optimizer: takes the parameters. By default AdamW, with a rate of 0.002 and a decay of 0.05
            that spares norms and biases.
        scheduler: takes the optimizer, or is a `Schedule`. By default a cosine over the run.

    Attributes:
        lr: if set, as Lightning's tuner does, it replaces the optimizer's rate.
        results: the latest figures under "train", "val" and "test", also those that aren't numbers.
    """

    monitor: ClassVar[str] = "val/loss"
    """The score that picks the best checkpoint, unless another is named."""
    monitor_mode: ClassVar[str] = "min"
    """Or "max". A subclass that names a `monitor` needs it only where that name doesn't tell."""
    score_names: ClassVar[tuple[str, ...]] = ("loss",)
    takes_none: ClassVar[bool] = True
    """Tells `CloudDataModule` that a rank with no batch left can be handed None."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "monitor" in vars(cls) and "monitor_mode" not in vars(cls):
            fix = f'give {cls.__name__} a monitor_mode = "max" or "min"'
            cls.monitor_mode = mode_of(cls.monitor, fix)

    def __init__(
        self,
        model: nn.Module,
        *,
        loss: Callable[..., Tensor] | None = None,
        optimizer: Callable[[Iterable[nn.Parameter]], Optimizer] | None = None,
        scheduler: Callable[[Optimizer], Any] | Schedule | None = None,
    ) -> None:
        super().__init__()
        for name, given in (("optimizer", optimizer), ("scheduler", scheduler)):
            if not (given is None or callable(given) or isinstance(given, Schedule)):
                raise TypeError(
                    f"{name} must be a function that builds one, such as a functools.partial of "
                    f"its class; got a {type(given).__name__}"
                )
        self.model, self.loss = model, self.default_loss() if loss is None else loss
        self.class_names: list[str] = []
        self.lr: float | None = None
        self.results: dict[str, dict[str, Any]] = {}
        self.totals, self._repeats = Totals(), Repeats()
        self._optimizer = optimizer
        is_schedule = isinstance(scheduler, Schedule)
        self._schedule: Any = scheduler if is_schedule else Schedule(scheduler or Cosine)  # type: ignore[arg-type]
        self._steps: list[dict[str, Tensor]] = []
        self._views: Sequence[Callable[[AnyBatch], AnyBatch]] = ()
        self.use_step(None)

    # What a task of your own overrides.

    def default_loss(self) -> Any:
        return None

    def objective(self, prediction: Tensor, batch: AnyBatch) -> Tensor:
        """The scalar to minimise. In a CUDA graph, it must not wait for the device."""
        if self.loss is None:
            raise UserError(f"{type(self).__name__} needs a loss, or an objective of its own.")
        return self.loss(prediction, batch.labels)

    def training_scores(self, prediction: Tensor, batch: AnyBatch) -> dict[str, Tensor]:
        """Cheap scalars to log with each training step, under the same rule."""
        return {}

    def measure(self, prediction: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Scores (B,) of an evaluation batch's clouds; their means over the set are logged.

        A packed batch arrives one cloud at a time. What is no mean goes into `self.totals`.
        """
        return {}

    def scores(self, totals: dict[str, Tensor]) -> dict[str, Any]:
        """Plain values, from the means and counts of a whole pass. The numbers are logged."""
        return {name: total.item() for name, total in totals.items() if total.ndim == 0}

    def weight_of(self, batch: Batch) -> Tensor | int:
        """What `objective` divides by, and so the weight of its result in the mean over a set."""
        return batch.num_clouds

    def combine_votes(self, predictions: Iterable[Tensor]) -> Tensor:
        raise UserError(f"votes can't average the predictions of {type(self).__name__}.")

    # The steps.

    def forward(
        self, points: Tensor, features: Tensor | None = None, offsets: Tensor | None = None
    ) -> Tensor:
        """The model's prediction."""
        inputs = {"points": points, "features": features, "offsets": offsets}
        return self._predict(to_batch(inputs))["output"]

    def step(self, batch: AnyBatch) -> tuple[Tensor, dict[str, Tensor], dict[str, Any]]:
        """The training loss, the scores to log, and the model's further outputs."""
        outputs = self._call_model(batch)
        prediction = outputs.pop("output")
        loss = _scalar(self.objective(prediction, batch))
        if (extra := outputs.pop("loss", None)) is not None:
            loss = loss + _scalar(extra)
        scores = {"loss": loss.detach(), **self.training_scores(prediction.detach(), batch)}
        return loss, scores, outputs

    def use_step(self, step: Step | None, hand_over: Callable[[], None] | None = None) -> None:
        """Train with a compiled or captured form of `step`; None puts the plain one back.

        `hand_over` supplies the gradients, clipped, of a loss that requires none.
        """
        self._replacement, self._hand_over, self._is_clipped = step, hand_over, False

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as weight averaging makes, has no part in a compiled or captured step."""
        return {**super().__getstate__(), "_replacement": None, "_hand_over": None}

    @property
    def current_step(self) -> Step:
        return self._replacement or self.step

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        loss, scores, outputs = self.current_step(self.as_batch(batch))
        self._steps.append(scores)
        # Only in the steps that loggers get: `log` takes as long as a small network's whole step.
        trainer: Any = self.trainer
        is_due = (
            trainer.log_every_n_steps and not (self.global_step + 1) % trainer.log_every_n_steps
        )
        if is_due or (batch_idx == 0 and (trainer.progress_bar_callback or not self.results)):
            for name, value in scores.items():
                # A bar's value goes to the host, as Lightning reads it again in every later step.
                shown = name == "loss" and trainer.progress_bar_callback is not None
                self.log(f"train/{name}", value.cpu() if shown else value, shown, batch_size=1)
        return {**outputs, "loss": loss}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Returns the model's outputs, and under "samples" the figures of each cloud."""
        if batch is None:
            return None
        # In float32, so that scores are those of the model that `load_model` returns.
        with torch.autocast(self.device.type, enabled=False):
            if hasattr(batch, "predictions"):
                return self.evaluate_scene(batch)
            batch = self._repeats.remove(self.as_batch(batch), self.trainer, dataloader_idx)
            return None if batch is None else self._evaluate(batch)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        self._views = getattr(getattr(self.trainer, "datamodule", None), "test_views", ())
        return self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        if hasattr(batch, "predictions"):
            return torch.cat([logits[0] for _, logits, _ in batch.predictions(self, self.device)])
        return [] if batch is None else self._predict(self.as_batch(batch))["output"]

    def evaluate_scene(self, scene: Any) -> dict[str, Any]:
        raise UserError(f"Whole scenes are for segmentation, not for {type(self).__name__}.")

    def as_batch(self, given: Any) -> AnyBatch:
        batch = to_batch(given)
        if self.dtype != torch.float64:  # NumPy's default, which Datasets often hand on
            for name, part in zip(batch._fields, batch, strict=True):
                if part is not None and part.dtype == torch.float64:
                    batch = batch._replace(**{name: part.float()})
        return batch

    def parts(self, prediction: Tensor, batch: AnyBatch) -> Iterable[tuple[Tensor, Batch]]:
        """The padded batches in which an evaluation batch is scored."""
        return batch.clouds(prediction) if isinstance(batch, PackedBatch) else [(prediction, batch)]

    def describe_samples(self, prediction: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Further columns (B,) for the table of test predictions."""
        return {}

    def _scene_predictions(self, scene: Any) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Votes clamp a scene after they have turned it, as training does."""
        steps = getattr(scene, "preprocessing", None)
        if not (self._views and isinstance(steps, Preprocessing) and steps.bounds):
            return scene.predictions(self, self.device)

        def vote(points: Tensor, features: Any = None, offsets: Any = None) -> Tensor:
            inputs = {"points": points, "features": features, "offsets": offsets}
            return self._predict(to_batch(inputs), steps.bounds)["output"]

        unclamped = replace(scene, preprocessing=replace(steps, bounds=None))
        return unclamped.predictions(vote, self.device)

    def _evaluate(self, batch: AnyBatch) -> dict[str, Any]:
        outputs, samples = self._predict(batch), []
        self.totals.count("samples", batch.num_clouds)
        for prediction, part in self.parts(outputs["output"], batch):
            figures = self._add_to_totals(prediction, part, outputs.get("loss", 0))
            described = self.describe_samples(prediction, part) if self.trainer.testing else {}
            samples.append(described | figures)
        columns = {name: torch.cat([part[name] for part in samples]) for name in samples[0]}
        return {**outputs, "samples": columns}

    def _add_to_totals(
        self, prediction: Tensor, batch: Batch, extra_loss: Any = 0
    ) -> dict[str, Tensor]:
        loss = _scalar(self.objective(prediction, batch)) + extra_loss
        self.totals.average("loss", loss, self.weight_of(batch))
        figures = self.measure(prediction, batch)
        for name, values in figures.items():
            self.totals.average(name, values.float())
        return figures

    def _call_model(self, batch: AnyBatch) -> dict[str, Any]:
        inputs = [batch.points] if batch.features is None else [batch.points, batch.features]
        packed = {"offsets": batch.offsets} if isinstance(batch, PackedBatch) else {}
        result = self.model(*inputs, **packed)
        outputs = dict(result) if isinstance(result, Mapping) else {"output": result}
        if "output" not in outputs:
            raise UserError(f"The model's mapping needs the key output; it has {list(outputs)}.")
        return outputs

    def _predict(self, batch: AnyBatch, bounds: Bounds = None) -> dict[str, Any]:
        def call(view: AnyBatch) -> dict[str, Any]:
            return self._call_model(view._replace(points=clamped(view.points, bounds)))

        outputs = call(batch)
        if self._views:
            others = [call(view(batch))["output"] for view in self._views]
            outputs["output"] = self.combine_votes([outputs["output"], *others])
        return outputs

    # The figures of a pass.

    def training_results(self) -> dict[str, float]:
        """Means over this epoch's steps with a finite loss. Every rank must call it."""
        if self._steps:
            totals, steps, self._steps = Totals(), self._steps, []
            finite = torch.stack([step["loss"] for step in steps]).isfinite().float()
            for name in steps[0]:
                totals.average(name, torch.stack([step[name] for step in steps]).float(), finite)
            means = totals.compute(all_ranks=self.trainer.world_size > 1)
            self.results["train"] = {name: mean.item() for name, mean in means.items()}
        return self.results.get("train", {})

    def on_train_epoch_end(self) -> None:
        for name, mean in self.training_results().items():
            names = f"train/{name}", f"train/{name}_epoch"
            self.trainer.callback_metrics.update(dict.fromkeys(names, torch.tensor(mean)))
            if self.trainer.loggers:
                self._log_agreed(names[1], mean)

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def _forget_pass(self) -> None:
        """At both ends: a pass can break off, and a subclass may replace the hook at its start."""
        self.totals, self._repeats, self._views = Totals(), Repeats(), ()

    on_validation_start = on_test_start = _forget_pass

    def _report(self, stage: str) -> None:
        totals = self.totals.compute(all_ranks=self.trainer.world_size > 1)
        self._forget_pass()
        if "loss" not in totals:  # a subclass has a step of its own
            return
        samples, loss = int(totals.pop("samples")), float(totals.pop("loss"))
        scores = {**self.scores(totals), "loss": loss}
        self.results[stage] = {"samples": samples, **scores}
        for name, value in scores.items():
            if isinstance(value, int | float):
                shown = stage == "val" and f"val/{name}" == self.monitor
                self._log_agreed(f"{stage}/{name}", float(value), prog_bar=shown)

    def _log_agreed(self, name: str, value: float, **options: Any) -> None:
        """All ranks have the same value, which a mean over them would round."""
        self.log(name, value, sync_dist=True, reduce_fx="max", **options)

    # Optimization.

    def configure_optimizers(self) -> Any:
        # Under a loss scaler, a fused optimizer would show callbacks scaled gradients.
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        fused = self.device.type == "cuda" and scaler is None
        adamw = functools.partial(torch.optim.AdamW, lr=0.002, weight_decay=0.05, fused=fused)
        create = self._optimizer or ParameterGroups(self.model, adamw, decay_norms_and_biases=False)
        optimizer = create([p for p in self.parameters() if p.requires_grad])
        if self.lr is not None:
            base = optimizer.param_groups[0]["lr"]
            for group in optimizer.param_groups:
                group["lr"] = self.lr * (group["lr"] / base if base else 1)
        schedule = self._schedule.configure(
            optimizer, self.trainer, self.monitor, self.monitor_mode
        )
        return {"optimizer": optimizer, **({"lr_scheduler": schedule} if schedule else {})}

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._is_clipped = self._hand_over is not None and not loss.requires_grad
        if self._hand_over and self._is_clipped:
            self._hand_over()
        else:
            super().backward(loss, *args, **kwargs)

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if self._is_clipped:
            return
        # Lightning's own refuses fused optimizers in mixed precision, and leaves them the scale.
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler and optimizer.defaults.get("fused") and self.trainer.gradient_clip_val:
            scaler.unscale_(optimizer)
        elif self.trainer.precision != "bf16-mixed":
            super().configure_gradient_clipping(optimizer, *args, **kwargs)
            return
        self.clip([p for group in optimizer.param_groups for p in group["params"]])

    def clip(self, parameters: list[nn.Parameter]) -> None:
        if limit := self.trainer.gradient_clip_val:
            by_value = self.trainer.gradient_clip_algorithm == "value"
            (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)(parameters, limit)


def _scalar(loss: Tensor) -> Tensor:
    if loss.ndim:
        raise UserError(
            f"The loss must be one number, got shape {tuple(loss.shape)}. Reduce it, as "
            "loss.reduction=mean does."
        )
    return loss

"""`layerzoo predict` with a classifier: one table for all files."""

from contextlib import closing
from pathlib import Path

from layerzoo import io
from layerzoo.errors import UserError
from layerzoo.inference.batch import Input, about_input, prepare_output
from layerzoo.inference.events import Advanced, Failed, Finished, Tell
from layerzoo.inference.overlap import one_ahead
from layerzoo.inference.predictor import Classified, Predictor
from layerzoo.inference.table import Table


class ClassifyFiles:
    """Adds a row for each file to `out`/predictions.csv."""

    def __init__(self, inputs: list[Input], out: Path, skip_existing: bool) -> None:
        self._table, self._skip_existing = Table(out / "predictions.csv"), skip_existing
        prepare_output(out, [self._table.path, self._table.lock], inputs)

    def pending(self, share: list[Input], tell: Tell) -> list[Input]:
        """Reports the files that need no work, and returns the others."""
        self._table.tidy()
        pending = []
        for item in share:
            if self._skip_existing and item.path in self._table:
                tell(Finished(item, "already done"))
            else:
                pending.append(item)
        return pending

    def run(self, predictor: Predictor, share: list[Input], tell: Tell) -> None:
        with closing(one_ahead(lambda item: io.read(item.path), share)) as files:
            for item, reading in files:
                try:
                    with about_input(item):
                        result = predictor(cloud := reading.result())
                except UserError as error:
                    tell(Failed(item, str(error)))
                    continue
                assert isinstance(result, Classified)
                self._table.add(item.path, result.name, result.confidence)
                tell(Advanced(item, 1, len(cloud)))
                tell(Finished(item, f"{result.name} ({result.confidence:.1%})"))

    def finish(self) -> str | None:
        self._table.tidy()
        return f"Saved in {self._table.path}" if self._table.path.exists() else None

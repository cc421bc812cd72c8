"""The files of one run."""

import contextlib
import itertools
import json
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from layerzoo.aliases import with_current_paths
from layerzoo.errors import UserError
from layerzoo.runner.yaml_files import read_yaml, to_yaml
from layerzoo.storage import unwritable, write_atomically
from layerzoo.text import read_text

Config = dict[str, Any]
"""A run's settings, resolved to plain values."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create_dated(cls) -> "RunFolder":
        """A new folder under runs/, even if another run starts in the same second."""
        stem = Path("runs", time.strftime("%Y-%m-%d_%H-%M-%S")).absolute()
        for attempt in itertools.count(1):
            path = stem if attempt == 1 else Path(f"{stem}_{attempt}")
            try:
                path.mkdir(parents=True)
                break
            except OSError as error:
                if not path.exists():
                    raise unwritable(path, error) from error
        return cls(path)

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def last(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    def holds_run(self) -> bool:
        try:
            return any(path.exists() for path in (self.config, self.result, self.last, self.best))
        except OSError as error:
            raise unwritable(self.path, error) from error

    def refuse_if_used(self, *, resuming: bool = False) -> None:
        """Refuse a folder in which training would overwrite anything but its own earlier state."""
        if not self.holds_run():
            return
        if not resuming:
            raise UserError(
                f"{self.path} already holds a run. Choose another output_dir, or add resume=auto "
                "to go on with it."
            )
        if self.config.exists():
            self.read_config()
        if not self.last.exists() and (self.result.exists() or self.metrics.exists()):
            raise UserError(
                f"{self.path} holds results, but no checkpoints/last.ckpt to go on from. Put it "
                "back, or start a new run in another output_dir, with init_from= for old weights."
            )

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            if all(path.name == ".lock" for path in self.path.iterdir()):
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    def resume_advice(self) -> str:
        if not self.last.exists():
            return "No epoch had finished."
        folder = shlex.quote(str(self.path))
        return f"To go on from the last saved epoch: layerzoo train resume={folder}"

    def read_config(self) -> Config:
        if not self.config.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml.")
        config = read_yaml(self.config)
        if not isinstance(config, dict) or not isinstance(config.get("choices"), dict):
            raise UserError(f"{self.config} is not the config of a layerzoo run.")
        return upgraded(config)

    def read_result(self) -> dict[str, Any] | None:
        """None for a run that has not finished."""
        if not self.result.is_file():
            return None
        try:
            result = json.loads(read_text(self.result))
        except json.JSONDecodeError as error:
            raise UserError(f"{self.result} is not valid JSON: {error}.") from error
        if not isinstance(result, dict) or not isinstance(result.get("test"), dict):
            raise UserError(f"{self.result} is not the result of a layerzoo run.")
        return result

    def write_result(self, result: dict[str, Any]) -> None:
        write_atomically(self.result, to_json(result))

    @contextlib.contextmanager
    def claim(self, config: Config) -> Iterator[None]:
        """Hold the folder against other runs, and store `config` in it."""
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another run is writing to {self.path}. Stop it first.") from None
        except OSError as error:
            raise unwritable(self.path, error) from error
        try:
            self.refuse_if_used(resuming=bool(config["resume"]))
            was_used = self.holds_run()
            stored = {**config, "output_dir": str(self.path), "resume": None}
            write_atomically(self.config, to_yaml(stored))
            try:
                yield
            except BaseException:
                if not was_used and not self.last.exists():
                    self.config.unlink(missing_ok=True)  # the corrected command may use the folder
                raise
        finally:
            lock.release()


def upgraded(config: Config) -> Config:
    """A config of any release, with today's keys and import paths."""
    config = with_current_paths(config)
    newer: Config = {
        "monitor": None,
        "monitor_mode": None,
        "votes": 1,
        "notes": {},
        "callbacks": {},
    }
    config |= {key: value for key, value in newer.items() if key not in config}
    if isinstance(data := config.get("data"), dict):
        newer = {"transforms": [], "vector_fields": [], "packed": None}
        data |= {key: value for key, value in newer.items() if key not in data}
    return config


def to_json(result: dict[str, Any]) -> str:
    """Strict JSON, with null for NaN and infinity."""
    strict = json.loads(json.dumps(result), parse_constant=lambda name: None)
    return json.dumps(strict, indent=2, ensure_ascii=False) + "\n"


def flatten(config: Config, prefix: str = "") -> dict[str, Any]:
    """Dotted keys, as on the command line."""
    flat = {}
    for key, value in config.items():
        nested = isinstance(value, dict) and value
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat

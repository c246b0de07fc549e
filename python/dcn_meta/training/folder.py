"""The files of a run."""

from __future__ import annotations

import json
import math
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dcn_meta.training.checkpoint import Checkpoint, write_atomically


def to_json(record: dict[str, Any]) -> str:
    """One line of strict JSON, which has null in place of NaN and infinity."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()})


class RunFolder:
    """Names, reads and removes a run's own files. Any others in the folder are left alone."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.settings = self.path / "settings.json"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.plots = self.path / "plots"
        self._snapshots = self.path / "snapshots"

    def snapshot(self, step: int) -> Path:
        return self._snapshots / f"step-{step:07d}.safetensors"

    def snapshot_steps(self) -> list[int]:
        numbers = (path.stem.removeprefix("step-") for path in self._snapshots.glob("step-*.safetensors"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def read_checkpoint(self, step: int | None = None) -> Checkpoint:
        """The latest checkpoint, or the snapshot of `step`."""
        if not self.checkpoint.is_file():
            raise FileNotFoundError(f"{self.path} is not a run folder: it has no {self.checkpoint.name}")
        if step is not None and step not in self.snapshot_steps():
            raise ValueError(f"{self.path} has no snapshot of step {step}; it has {self.snapshot_steps()}")
        return Checkpoint.read(self.checkpoint if step is None else self.snapshot(step))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Every whole line. A kill can leave the last one unfinished."""
        records = []
        lines = self.metrics.read_bytes().splitlines(keepends=True) if self.metrics.exists() else []
        for number, line in enumerate(lines, 1):
            if line.endswith(b"\n") and line.strip():
                try:
                    records.append(json.loads(line))
                except ValueError as error:
                    raise ValueError(f"line {number} of {self.metrics} is not JSON: mend or delete it") from error
        return records

    def best_step(self) -> int | None:
        """The snapshot with the best validation score, if any has one. The later wins a tie."""
        kept = self.snapshot_steps()
        merits = [
            (sign * record[key], record["step"])
            for record in self.read_metrics()
            for key, sign in (("val_accuracy", 1), ("val_mse", -1))
            if record.get(key) is not None and record["step"] in kept
        ]
        return max(merits)[1] if merits else None

    def log(self, record: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(to_json(record) + "\n")

    def check_unused(self, overwrite: bool) -> None:
        """Raise unless a new run may be written here."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, not a folder for the run")
        if overwrite:
            return
        if self.checkpoint.exists():
            raise FileExistsError(
                f"{self.path} already holds a run: continue it with --resume, replace it with --overwrite, "
                "or choose another --out"
            )
        if used := [path for path in (self.settings, self.metrics) if path.exists()] + self._products():
            raise FileExistsError(f"{used[0]} exists: replace it with --overwrite, or choose another --out")

    def lock(self) -> AbstractContextManager[object]:
        """Make the folder and keep other writers out. The system drops the lock when the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise FileExistsError(f"another process is training in {self.path}") from None

    def clear(self) -> None:
        """Remove what an earlier run made."""
        for path in self._products():
            path.unlink()
        self.metrics.unlink(missing_ok=True)

    def rewind(self, step: int) -> None:
        """Forget what was written after the checkpoint of `step`: the run is about to write it again."""
        kept = [to_json(record) + "\n" for record in self.read_metrics() if record["step"] <= step]
        write_atomically(self.metrics, "".join(kept).encode())
        self._snapshots.mkdir(exist_ok=True)
        for later in self.snapshot_steps():
            if later > step:
                self.snapshot(later).unlink()

    def _products(self) -> list[Path]:
        plots = (self.plots / f"{name}.png" for name in ("curves", "fits", "boundaries", "choices"))
        return [
            *map(self.snapshot, self.snapshot_steps()),
            *self.tensorboard.glob("events.out.tfevents.*"),
            *filter(Path.exists, plots),
        ]

"""The files of a run."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dcn_meta.training.checkpoint import Checkpoint, DamagedError, is_checkpoint
from dcn_meta.training.files import naming, write_atomically


def to_json(record: dict[str, Any]) -> str:
    """One line of strict JSON, which has null in place of NaN and infinity."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()})


class RunFolder(os.PathLike[str]):
    """Names, reads and removes a run's own files. Any others in the folder are left alone.

    The checkpoint says what the run is. A snapshot or a line of metrics from a later step is no part of it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.settings = self.path / "settings.json"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.plots = self.path / "plots"
        self._snapshots = self.path / "snapshots"
        self._successor = self.path / ".next-run.safetensors"
        self._is_locked = False

    def __fspath__(self) -> str:
        return str(self.path)

    def snapshot(self, step: int) -> Path:
        return self._snapshots / f"step-{step:07d}.safetensors"

    def snapshot_steps(self) -> list[int]:
        numbers = (path.stem.removeprefix("step-") for path in self._snapshots.glob("step-*.safetensors"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def holds_run(self) -> bool:
        return any(map(is_checkpoint, (self._successor, self.checkpoint, *map(self.snapshot, self.snapshot_steps()))))

    def read_checkpoint(self) -> Checkpoint:
        """The checkpoint or, if that is damaged or gone, the latest whole snapshot."""
        try:
            for path in (self._successor, self.checkpoint):
                if path.is_file():
                    return Checkpoint.read(path)
            raise FileNotFoundError(f"{self.path} is not a run folder: it has no {self.checkpoint.name}")
        except (DamagedError, FileNotFoundError):
            for step in reversed(self.snapshot_steps()):
                with suppress(DamagedError):
                    return Checkpoint.read(self.snapshot(step))
            raise

    def read_metrics(self, last_step: float = math.inf) -> list[dict[str, Any]]:
        """Every whole line, up to a step. A kill can leave the last one unfinished."""
        records = []
        lines = self.metrics.read_bytes().splitlines(keepends=True) if self.metrics.exists() else []
        for number, line in enumerate(lines, 1):
            if line.endswith(b"\n") and line.strip():
                try:
                    records.append(json.loads(line))
                except ValueError as error:
                    raise ValueError(f"line {number} of {self.metrics} is not JSON: mend or delete it") from error
        return [record for record in records if record["step"] <= last_step]

    def best_step(self, last_step: int) -> int | None:
        """The step that validated best, of those scored on the same tasks as the last. The later wins a tie."""
        records = [record for record in self.read_metrics(last_step) if "val_episodes" in record]
        merits = [
            (sign * record[key], record["step"])
            for record in records
            for key, sign in (("val_accuracy", 1), ("val_mse", -1))
            if record.get(key) is not None and record["val_episodes"] == records[-1]["val_episodes"]
        ]
        return max(merits)[1] if merits else None

    def log(self, record: dict[str, Any]) -> None:
        with naming(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(to_json(record) + "\n")

    def write_metrics(self, records: Iterable[dict[str, Any]]) -> None:
        write_atomically(self.metrics, "".join(to_json(record) + "\n" for record in records).encode())

    def check_unused(self, overwrite: bool) -> None:
        """Raise unless a new run may be written here. Only a run of ours may be overwritten."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, not a folder for the run")
        if not self.holds_run():
            if used := self._files():
                raise FileExistsError(
                    f"{used[0]} exists, but the folder holds no run of dcn-kernels: move it, or choose another"
                )
        elif not overwrite:
            raise FileExistsError(
                f"{self.path} already holds a run: continue it with --resume, replace it with --overwrite "
                "(resume=True or overwrite=True in Python), or choose another folder"
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Make the folder and keep other writers out. It nests, and the system drops it when the process ends."""
        if self._is_locked:
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise FileExistsError(f"another process is training in {self.path}") from None
        with held:
            self._is_locked = True
            try:
                self._install_successor()
                yield
            finally:
                self._is_locked = False

    def begin(self, checkpoint: Checkpoint) -> None:
        """Make a new run the folder's, in one move: once its checkpoint is on disk, readers see it and no other."""
        checkpoint.write(self._successor)
        self._install_successor()

    def rewind(self, step: int) -> None:
        """Forget what was written after the checkpoint of `step`: the run is about to write it again."""
        self.write_metrics(self.read_metrics(step))
        self._snapshots.mkdir(exist_ok=True)
        for later in self.snapshot_steps():
            if later > step:
                self.snapshot(later).unlink()
        for partial in self._snapshots.glob("step-*.safetensors.partial"):
            partial.unlink()

    def _install_successor(self) -> None:
        """Remove the run that is being replaced. If this is cut short, the next writer finishes it."""
        if self._successor.exists():
            for path in self._files():
                path.unlink()
            self._successor.replace(self.checkpoint)

    def _files(self) -> list[Path]:
        """Those that exist under the names that a run uses."""
        plots = (self.plots / f"{name}.png" for name in ("curves", "fits", "boundaries", "choices"))
        return [
            *filter(Path.exists, (self.checkpoint, self.settings, self.metrics, *plots)),
            *map(self.snapshot, self.snapshot_steps()),
            *self.tensorboard.glob("events.out.tfevents.*"),
        ]

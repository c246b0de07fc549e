"""Those who are told how a run is going."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dcn_meta.training.evaluation import Score


class Listener:
    """Does nothing. Only the process that writes the run has listeners."""

    def began(self, step: int) -> None:
        """The folder is ready."""

    def stepped(self, step: int) -> None:
        """Called after every update, so it must be quick."""

    def logged(self, record: dict[str, Any], score: Score | None) -> None:
        """A line has been added to the metrics."""

    def close(self) -> None:
        """The run has ended, in whatever way."""


class TensorBoard(Listener):
    def __init__(self, folder: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ImportError("TensorBoard needs dcn-kernels installed with its `tensorboard` extra") from error
        self._open = lambda step: SummaryWriter(str(folder), purge_step=step + 1)
        self._writer: SummaryWriter | None = None

    def began(self, step: int) -> None:
        self._writer = self._open(step)

    def logged(self, record: dict[str, Any], score: Score | None) -> None:
        for name, value in record.items():
            if self._writer and name != "step":
                self._writer.add_scalar(name, value, record["step"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()

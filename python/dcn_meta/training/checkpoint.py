"""Checkpoints: safetensors files with a version, replaced in one move. Nothing in them is ever unpickled."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

FORMAT = 1
_KEY = "dcn_meta"
_HEADER = ("step", "seconds", "settings", "data")


def write_atomically(path: Path, content: bytes) -> None:
    """Whenever the process or the machine stops, `path` holds either all of `content` or what it held before."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Checkpoint:
    """A run after `step` updates. A snapshot is one without the optimiser."""

    step: int
    seconds: float
    settings: dict[str, Any]
    data: dict[str, Any]
    """What the run must remember of its data: how images become inputs, and the classes of each split."""
    learner: dict[str, Tensor]
    optimizer: dict[str, Tensor] = field(default_factory=dict)

    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in (*self.learner.values(), *self.optimizer.values()))

    def write(self, path: Path) -> None:
        tensors = {
            # Copied, because safetensors refuses views of one buffer, and so tied parameters.
            f"{part}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
            for part, state in (("learner", self.learner), ("optimizer", self.optimizer))
            for name, tensor in state.items()
        }
        header = {"format": FORMAT, **{name: getattr(self, name) for name in _HEADER}}
        write_atomically(path, safetensors.torch.save(tensors, {_KEY: json.dumps(header)}))

    @staticmethod
    def read(path: Path) -> Checkpoint:
        parts: dict[str, Any] = {"learner": {}, "optimizer": {}}
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[_KEY])
                if header["format"] > FORMAT:
                    raise ValueError(
                        f"{path} has format {header['format']}, and this release reads up to {FORMAT}: "
                        "upgrade dcn-kernels"
                    )
                for key in file.keys():  # noqa: SIM118 (it is not a dict)
                    part, _, name = key.partition("/")
                    parts[part][name] = file.get_tensor(key)
            return Checkpoint(**{name: header[name] for name in _HEADER} | parts)
        except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
            raise ValueError(f"{path} is damaged, or is not a checkpoint of dcn-kernels ({error})") from error

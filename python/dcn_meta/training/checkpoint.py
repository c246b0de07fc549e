"""Checkpoints: safetensors files with a format number and a checksum. Nothing in them is ever unpickled."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dcn_meta.training import migration
from dcn_meta.training.files import write_atomically

FORMAT = 2
_KEY = "dcn_meta"
_HEADER = ("step", "seconds", "settings", "data")


class DamagedError(ValueError):
    """A file that does not hold what was written to it."""


def is_checkpoint(path: Path) -> bool:
    """Whether the file begins as one of ours does, whatever became of the rest."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"__metadata__":{{"{_KEY}":'.encode() in file.read(64)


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

    @property
    def is_built_in(self) -> bool:
        """Whether its settings say how to build the learner and open the data, as those of `dcn train` do."""
        return "learner.method" in self.settings

    def write(self, path: Path) -> None:
        tensors = {
            # Copied, because safetensors refuses views of one buffer, and so tied parameters.
            f"{part}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
            for part, state in (("learner", self.learner), ("optimizer", self.optimizer))
            for name, tensor in state.items()
        }
        header = {"format": FORMAT, "settings_format": migration.FORMAT, "crc32": _checksum(tensors)}
        header |= {name: getattr(self, name) for name in _HEADER}
        write_atomically(path, safetensors.torch.save(tensors, {_KEY: json.dumps(header)}))

    @staticmethod
    def read(path: Path) -> Checkpoint:
        try:
            with safetensors.safe_open(path, "pt") as file:
                if _KEY not in (metadata := file.metadata() or {}):
                    raise ValueError(f"{path} is not a checkpoint of dcn-kernels")
                header = json.loads(metadata[_KEY])
                if header["format"] > FORMAT or header.get("settings_format", 1) > migration.FORMAT:
                    raise ValueError(f"{path} has format {header['format']}, from a later release: upgrade dcn-kernels")
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is not a dict)
            if header["format"] > 1 and header["crc32"] != _checksum(tensors):
                raise DamagedError(f"{path} is damaged: its tensors do not match their checksum")
            parts: dict[str, Any] = {"learner": {}, "optimizer": {}}
            for key, tensor in tensors.items():
                part, _, name = key.partition("/")
                parts[part][name] = tensor
            header["settings"] = migration.migrate(header["settings"], header.get("settings_format", 1))
            return Checkpoint(**{name: header[name] for name in _HEADER} | parts)
        except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
            raise DamagedError(f"{path} is damaged, or is not a checkpoint of dcn-kernels ({error})") from error


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum

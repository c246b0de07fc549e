"""A batch of tasks."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

Device = torch.device | str


@dataclass(frozen=True, eq=False)
class Episodes:
    """T tasks: inputs `[T, N, ...]`, with int64 labels `[T, N]` or real targets `[T, N, outputs]`."""

    support_x: Tensor
    support_y: Tensor
    query_x: Tensor
    query_y: Tensor

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The fields, in the order that `Learner.meta_loss` takes them."""
        return self.support_x, self.support_y, self.query_x, self.query_y

    def to(self, device: Device) -> Episodes:
        return Episodes(*(send(tensor, device) for tensor in self.tensors()))

    def __len__(self) -> int:
        return len(self.support_x)

    def __getitem__(self, tasks: int | slice) -> Episodes:
        """Some of the tasks. The task axis is kept, also for a single index."""
        return Episodes(*(t[tasks] if isinstance(tasks, slice) else t[tasks, None] for t in self.tensors()))


def send(tensor: Tensor, device: Device) -> Tensor:
    """`tensor.to(device)`, without making the host wait for a GPU."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

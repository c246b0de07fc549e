"""The processes that share a run: one, or the ranks that `torchrun` started."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


def pick_device(name: str, index: int = 0) -> torch.device:
    """The device for `auto`, `cpu`, `cuda` or `cuda:N`. A GPU that is not numbered is number `index`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise ValueError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index = int(number or index)
    if index >= torch.cuda.device_count():
        raise ValueError(f"there is no device cuda:{index}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def split_evenly(items: range, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by at most one."""
    return [items[len(items) * part // parts : len(items) * (part + 1) // parts] for part in range(parts)]


@dataclass(frozen=True)
class World:
    """This process's place among them. With one process, every method is local."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_writer(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with its sum over the ranks."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        """Whether any rank passed True. The exchange is between hosts, so it does not wait for a GPU."""
        return flag if self.size == 1 else bool(self.sum_(torch.tensor(int(flag))))

    def on_writer(self, action: Callable[[], object]) -> None:
        """Run `action` in the writer alone, while the others wait. If it fails, all ranks do."""
        self.any(False)  # the others may still be reading what the writer is about to change
        failed = self.is_writer
        try:
            if self.is_writer:
                action()
            failed = False
        finally:
            failed = self.any(failed)
        if failed:
            raise ValueError("rank 0 could not write the run; see its message")


@contextmanager
def join_world(device_name: str) -> Iterator[World]:
    """Join the process group that `torchrun` describes in the environment, if it does."""
    launched = dist.is_available() and dist.is_torchelastic_launched()
    device = pick_device(device_name, int(os.environ["LOCAL_RANK"]) if launched else 0)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not launched:
        yield World(device)
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield World(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()

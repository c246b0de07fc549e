"""The processes that share a run: one, or the ranks that `torchrun` started."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def pick_device(name: str, index: int = 0) -> torch.device:
    """The device for `auto`, `cpu`, `mps`, `cuda` or `cuda:N`. A GPU that is not numbered is number `index`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name in ("mps", "mps:0"):
        if not torch.backends.mps.is_available():
            raise ValueError("there is no device mps: it needs an Apple GPU, and a build of torch for it")
        return torch.device("mps", 0)
    kind, _, number = name.partition(":")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise ValueError(f"the device must be auto, cpu, mps, cuda or cuda:N, not {name!r}")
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
    group: Any = None
    """The process group, if it is not torch's default one."""

    @property
    def is_writer(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with its sum over the ranks."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def copy_from_writer_(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the writer's values."""
        for tensor in tensors if self.size > 1 else ():
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0, group=self.group)
            tensor.detach().copy_(dense)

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
            raise ValueError("rank 0 could not use the run folder; see its message")


def join_world(device_name: str) -> World:
    """Join the caller's process group, or else the one that `torchrun` describes in the environment, if any."""
    is_shared = dist.is_available() and (dist.is_initialized() or dist.is_torchelastic_launched())
    device = pick_device(device_name, int(os.environ.get("LOCAL_RANK", 0)) if is_shared else 0)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not is_shared:
        return World(device)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    if not dist.is_initialized():
        dist.init_process_group(backend)
        atexit.register(_leave)  # not sooner: a script may train several runs, and the group cannot be formed twice
    group = None if "gloo" in dist.get_backend_config() else dist.new_group(backend=backend)
    return World(device, dist.get_rank(), dist.get_world_size(), group)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()

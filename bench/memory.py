"""A side's peak memory above an idle torch, and the heap policy for timing."""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import platform
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from bench.case import Case, Unavailable
from bench.cases import all_cases

LIMIT = 16 << 30  # a kept heap fragments: the largest baseline, of 8 GB, spreads over about 13
_WORN = 3 << 30

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_IMPORTS = [__name__, "torch._dynamo", "dcn_meta.training.step", "dcn_meta.training.recipes", "higher"]


def keep_heap() -> None:
    """Have glibc reuse freed memory, as `dcn train` does. Page faults would cost the baselines far more than us."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


def limit_heap() -> None:
    """Make an allocation past the limit fail, before the system has to end this process or another."""
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + LIMIT, hard))


def heap_is_worn() -> bool:
    """Whether a baseline has left the heap so large that what follows should start afresh."""
    return status("RssAnon") > _WORN


def peak_bytes(case: Case, side: str, device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        idle = torch.cuda.memory_allocated(device)
        _run(case, side, device)
        return torch.cuda.max_memory_allocated(device) - idle
    if sys.platform != "linux":
        raise Unavailable("peak memory on a CPU is read from Linux's /proc")
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # leave room for the other process
    context = multiprocessing.get_context("forkserver")  # its server is a new interpreter, with the stock allocator
    context.set_forkserver_preload(_IMPORTS)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_in_new_process, case.id, side, torch.get_num_threads()).result()


def _run(case: Case, side: str, device: torch.device) -> None:
    build, setting = case.sides[side]
    with setting(device):
        build(device).answer()


def _in_new_process(case_id: str, side: str, threads: int) -> int:
    """The resident peak, which sees the kernels' own working memory too, less the libraries' code."""
    torch.set_num_threads(threads)
    case = next(case for case in all_cases("cpu") if case.id == case_id)
    idle = status("RssAnon")
    _run(case, side, torch.device("cpu"))
    return status("VmHWM") - status("RssFile") - idle


def status(field: str) -> int:
    (kilobytes,) = re.findall(rf"^{field}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return 1024 * int(kilobytes)

"""The C++ backend: hands a `Call` to the extension built from `csrc/`."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch  # before the extension, so that both use torch's OpenMP threads

from dcn_kernels.backends.call import Call

_problem: str | None = None
try:
    native: Any = importlib.import_module(f"{__name__}._native")
except ModuleNotFoundError:
    _problem = "the C++ extension was not built; install a C++17 compiler (GCC or Clang), then reinstall dcn-kernels"
    if (Path(__file__).parents[3] / "csrc").is_dir():
        _problem = (
            "the C++ extension was not built in the source tree that Python imported; "
            "run from another folder, or run `pip install -e .` there with a C++17 compiler"
        )
except ImportError as error:
    _problem = f"the C++ extension failed to load: {error}"


class _Listener(threading.local):
    """Told of every launch on its thread. `capture` listens."""

    hear: Callable[[Call], None] | None = None


listener = _Listener()


def unavailable() -> str | None:
    return _problem


def describe() -> str:
    threads = torch.get_num_threads() if native.threaded else "built without OpenMP, so 1"
    return f"{native.instruction_set()} (of {', '.join(native.instruction_sets())}), {threads} threads"


def beats_blas() -> bool:
    """Whether its matrix product is faster than torch's. On AMD's Zen 5 it takes half the time of MKL's."""
    return bool(native.is_amd and native.instruction_set() == "avx512" and torch.backends.mkl.is_available())


def bind(call: Call) -> Any:
    """The call with its kernel. It holds the tensors' addresses, and does not keep them alive."""
    first: Any = call.inputs[0]
    return native.Launch(*call, first.dtype == torch.float64, torch.get_num_threads())


def launch(call: Call) -> None:
    bind(call).run()
    if listener.hear is not None:
        listener.hear(call)

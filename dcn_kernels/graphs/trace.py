"""What some Python code asks of torch, as a value that is equal whenever it would ask the same."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as fn
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from dcn_kernels import internals
from dcn_kernels.nn.norm import normalize
from dcn_kernels.tasks import trees
from dcn_kernels.tasks.router import write_target

_CONSTANTS = (*trees.CONSTANTS, type(...), torch.memory_format, torch.layout)
_HOST_READS = {getattr(Tensor, name) for name in ("item", "tolist", "numpy", "__array__", "__dlpack__", "__repr__")}
_HOST_READS |= {getattr(Tensor, f"__{name}__") for name in ("bool", "int", "float", "index", "format")}


class Untraceable(Exception):
    """The code's calls do not say all that it does."""


class Trace(TorchFunctionMode):
    """Lists each call with its constants, and with where each of its tensors came from.

    The calls run, but their values mean nothing: batch norms are passed over, so that no running statistic moves.
    """

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self._numbers = {id(x): number for number, x in enumerate(inputs)}
        self._alive = list(inputs)
        self._outside: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _HOST_READS or not torch.is_grad_enabled():  # as in a custom Function, whose backward goes unseen
            raise Untraceable(func)
        if torch.is_autocast_enabled("cpu"):
            self.calls.append(torch.get_autocast_dtype("cpu"))
        for x in trees.tensors(write_target(func, args, kwargs)):
            if id(x) not in self._numbers or internals.storage(x) in self._outside:
                raise Untraceable(func)
        if hasattr(func, "for_tasks"):  # one of ours, which may use a custom Function
            self.calls.append((func, self._describe(args)))
            result = func(*args).clone()
        elif func is normalize:
            x, norm = args
            self.calls.append((func, self._describe(x), norm))
            result = fn.max_pool2d(x, 2, ceil_mode=norm.pool == "max_ceil") if norm.pool else x.clone()
        else:
            self.calls.append((func, self._describe(args), *((key, self._describe(x)) for key, x in kwargs.items())))
            result = args[0].clone() if func is fn.batch_norm or func is torch.batch_norm else func(*args, **kwargs)
        for y in result if isinstance(result, tuple | list) else (result,):
            if isinstance(y, Tensor):
                self._numbers[id(y)] = len(self._alive)
                self._alive.append(y)
        return result

    def note(self, result: Any) -> None:
        """Adds which tensors the code returned."""
        self.calls.append(self._describe(trees.tensors(result)))

    def _describe(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            if isinstance(x.grad_fn, BackwardCFunction):
                raise Untraceable(x.grad_fn)
            if id(x) in self._numbers:
                return self._numbers[id(x)]
            self._outside.add(internals.storage(x))
            return x.data_ptr(), x.shape, x.stride(), x.dtype, x.requires_grad
        if isinstance(x, _CONSTANTS):
            return type(x), x
        if isinstance(x, tuple | list):
            return list(map(self._describe, x))
        if isinstance(x, slice):
            return slice, self._describe((x.start, x.stop, x.step))
        raise Untraceable(type(x))

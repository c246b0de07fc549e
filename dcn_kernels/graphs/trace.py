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
_HOST_READS |= {Tensor.grad.__get__}  # type: ignore[union-attr]
_ADDRESSES = {Tensor.data_ptr, Tensor.untyped_storage}  # a kernel from elsewhere would be given an earlier call's
_TAKES_DERIVATIVES = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_CUSTOM_FUNCTION = "it uses an autograd Function, whose backward pass goes unseen"


class Untraceable(Exception):
    """The code's calls do not say all that it does, or are not those that were expected."""


class Trace(TorchFunctionMode):
    """Lists each call with its constants, and with where each of its tensors came from.

    The calls run, but their values mean nothing: batch norms are passed over, so that no running statistic moves.
    Given an `earlier` trace, none runs. Each must be that trace's next, and gets its answer, with empty tensors in
    place of the results. The `inputs` are then those of that trace.
    """

    def __init__(self, inputs: list[Tensor], earlier: Trace | None = None) -> None:
        super().__init__()
        self._device: str = earlier._device if earlier else inputs[0].device.type
        self.calls: list[Any] = []
        self._earlier, self._answers = earlier, list[Any]()
        self._numbers = {id(x): number for number, x in enumerate(inputs)}
        self._alive = list(inputs)
        self._stand_ins: dict[int, Tensor] = {}
        self._outside: set[Any] = set()
        self._constants: set[int] = set()  # made by factories alone; the recording checks that they are constant
        self.inputs = list(map(self._stand_in, inputs)) if earlier is None else inputs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is internals.set_grad_mode:
            return func(*args, **kwargs)
        is_constant = self._constants.issuperset(map(id, internals.tensors_in((args, *kwargs.values()))))
        if func in _ADDRESSES or (func in _HOST_READS and not is_constant):
            raise Untraceable(f"it calls {_name(func)}, which reads a tensor on the host")
        if internals.in_function_forward():
            raise Untraceable(_CUSTOM_FUNCTION)
        if func in _TAKES_DERIVATIVES:  # as the router does
            torch.set_grad_enabled(True)
        autocast = torch.is_autocast_enabled(self._device) and torch.get_autocast_dtype(self._device)
        described = (self._describe(args[0]), args[1]) if func is normalize else self._describe(args)
        call = (
            func,
            autocast,
            torch.is_grad_enabled(),
            described,
            *((key, self._describe(x)) for key, x in kwargs.items()),
        )
        index = len(self.calls)
        self.calls.append(call)
        if self._earlier is None:
            result = self._run(func, args, kwargs)
            self._answers.append(self._stand_in(result))
        elif self._earlier.calls[index : index + 1] == [call]:
            result = self._earlier._answers[index]
            result = list(result) if type(result) is list else result
        else:
            raise Untraceable(f"its calls have changed, at {_name(func)}")
        for y in result if isinstance(result, tuple | list) else (result,):
            if isinstance(y, Tensor):
                self._numbers[id(y)] = len(self._alive)
                self._alive.append(y)
                (self._constants.add if is_constant else self._constants.discard)(id(y))
        return result

    def note(self, result: Any) -> None:
        """Ends the trace with the tensors that the code returned, and lets go of all."""
        self.calls.append(self._describe(trees.tensors(result)))
        self._alive, self._numbers, self._stand_ins, self._outside = [], {}, {}, set()

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for x in trees.tensors(write_target(func, args, kwargs)):
            if id(x) not in self._numbers or internals.storage(x) in self._outside:
                raise Untraceable(f"{_name(func)} writes to a tensor that outlives the call")
        if hasattr(func, "for_tasks"):  # one of ours, which may use a custom Function
            return func(*args).clone()
        if func is normalize:
            x, norm = args
            return fn.max_pool2d(x, 2, ceil_mode=norm.pool == "max_ceil") if norm.pool else x.clone()
        return args[0].clone() if func is fn.batch_norm or func is torch.batch_norm else func(*args, **kwargs)

    def _stand_in(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            if id(x) not in self._stand_ins:
                self._stand_ins[id(x)] = torch.empty(0, device="cpu")
            return self._stand_ins[id(x)]
        if isinstance(x, tuple | list) and any(isinstance(y, Tensor) for y in x):
            return type(x)(list(map(self._stand_in, x)))
        return x

    def _describe(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            if isinstance(x.grad_fn, BackwardCFunction):
                raise Untraceable(_CUSTOM_FUNCTION)
            if id(x) in self._numbers:
                return self._numbers[id(x)]
            if self._earlier is None:
                self._outside.add(internals.storage(x))
                self._stand_ins[id(x)] = x  # a call may return it, as `to` does
            return x.data_ptr(), x.shape, x.stride(), x.dtype, x.requires_grad
        if isinstance(x, _CONSTANTS):
            return type(x), x
        if isinstance(x, tuple | list):
            return list(map(self._describe, x))
        if isinstance(x, slice):
            return slice, self._describe((x.start, x.stop, x.step))
        raise Untraceable(f"it passes torch a {type(x).__name__}")


def _name(func: Any) -> str:
    return getattr(func, "__name__", str(func))

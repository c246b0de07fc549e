"""The dispatch mode under which the passes of different ops share launches.

Passes wait until a torch operator needs their results. An addition or a ReLU of a waiting result does not need it: that
becomes an epilogue of the pass. Only code that reaches memory through torch's dispatcher can run under this mode.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from dcn_kernels import internals
from dcn_kernels.backends.triton.passes import ADD, RELU, RELU_BACKWARD, Epilogue, fills_memory
from dcn_kernels.backends.triton.schedule import Schedule

aten = torch.ops.aten
_READ_NO_VALUES = {aten._unsafe_view, aten.empty_like, aten.new_empty, aten.new_zeros, aten.ones_like, aten.zeros_like}


class Merging(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.schedule = Schedule()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds

    def __exit__(self, kind: Any, *error: Any) -> None:
        super().__exit__(kind, *error)
        if kind is None:
            self.schedule.finish()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Triton's interpreter calls torch during a launch.
        if func.is_view or func.overloadpacket in _READ_NO_VALUES or self.schedule.is_launching:
            return func(*args, **kwargs)
        tensors = list(internals.tensors_in((args, *kwargs.values())))
        if not all(map(_is_plain, tensors)):
            self.schedule.finish()
        elif not kwargs and (result := self._as_epilogue(func, args)) is not None:
            return result
        else:
            self.schedule.make_ready(tensors, to_write=func._schema.is_mutable)
        return func(*args, **kwargs)

    def _as_epilogue(self, func: Any, args: Any) -> Tensor | None:
        if func is aten.add.Tensor and isinstance(args[1], Tensor):
            result = self._extended(ADD, *args)
            return self._extended(ADD, *reversed(args)) if result is None else result
        if func is aten.relu.default:
            return self._extended(RELU, args[0])
        if func is aten.threshold_backward.default and args[2] == 0:
            return self._extended(RELU_BACKWARD, *args[:2])
        return None

    def _extended(self, operator: int, x: Tensor, other: Tensor | None = None) -> Tensor | None:
        result = torch.empty_like(x)
        is_alike = all(_layout(each) == _layout(x) for each in (result, other) if each is not None)
        is_taken = is_alike and fills_memory(x) and self.schedule.extend(x, Epilogue(operator, other, result))
        return result if is_taken else None


def current_schedule() -> Schedule | None:
    """That of the mode, which torch carries to the threads of a backward pass."""
    return next((mode.schedule for mode in internals.dispatch_modes() if isinstance(mode, Merging)), None)


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not (x.is_neg() or x._is_zerotensor())


def _layout(x: Tensor) -> tuple[object, ...]:
    return x.device, x.dtype, x.shape, [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]

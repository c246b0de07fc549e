"""A meta-gradient in fewer launches: on the Triton backend, the kernels of different ops share them."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from dcn_kernels import backends, internals
from dcn_kernels.ops.verdicts import KernelWarning
from dcn_kernels.tasks.snapshots import Circumstances

_PACKAGES = ("torch", "dcn_kernels", "dcn_meta")
_TOLERANCE = 0.02  # of the norm: another order of summation can move a value across a ReLU's kink


def is_stock(learner: nn.Module) -> bool:
    """Whether all the code that `learner` runs is torch's or this project's."""
    for module in learner.modules():
        code = type(module), *filter(callable, vars(module).values())
        packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in code}
        if internals.has_hooks(module) or not packages.issubset(_PACKAGES):
            return False
    return True


class Merged:
    """Calls `gradients`, a function of `learner`, under the Triton backend's `shared_launches`.

    Other code may read memory behind torch's back, so the learner must be stock. The merged kernels are new ones, so on
    the first batch they have to give what the ops' own give.
    """

    def __init__(self, gradients: Callable[..., list[Tensor]], learner: nn.Module) -> None:
        self._gradients, self._learner = gradients, learner
        self._is_sound: bool | None = None

    def __call__(self, *batch: Tensor) -> list[Tensor]:
        if self._is_sound is None and backends.choose(batch[0]) == "triton":
            self._is_sound = is_stock(self._learner) and self._proves_itself(batch)
        return self._merged(batch) if self._is_sound else self._gradients(*batch)

    def _merged(self, batch: tuple[Tensor, ...]) -> list[Tensor]:
        with backends.fused("triton").shared_launches():
            return self._gradients(*batch)

    def _proves_itself(self, batch: tuple[Tensor, ...]) -> bool:
        circumstances = Circumstances(self._learner, batch[0].device)
        with circumstances.again():
            expected = _joined(self._gradients(*batch))
        try:
            with circumstances.again():
                actual = _joined(self._merged(batch))
        except Exception as error:
            fault = f"raised {type(error).__name__}: {str(error).strip().splitlines()[-1:]}"
        else:
            if (actual - expected).norm() <= _TOLERANCE * expected.norm():
                return True
            fault = "gave another meta-gradient"
        if expected.isfinite().all():  # or the kernels are not to blame
            warnings.warn(f"each op has launches of its own, because merged kernels {fault}", KernelWarning, 2)
        return False


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([x.flatten().float() for x in tensors])

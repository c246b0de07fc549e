from __future__ import annotations

from collections.abc import Iterable
from typing import Unpack

from torch import Tensor, nn

from dcn_kernels.nn import DCNLayer
from dcn_meta.learners.inner_loop import InnerLoopLearner, InnerOptions


class MAML(InnerLoopLearner):
    """Model-agnostic meta-learning (Finn, Abbeel and Levine, 2017): gradient steps on the parameters of `net`.

    The arguments are those of `InnerLoopLearner`.
    """

    def __init__(
        self,
        net: nn.Module,
        steps: int = 1,
        lr: float | Tensor = 0.01,
        *,
        adapted: str | Iterable[str] | None = None,
        **options: Unpack[InnerOptions],
    ) -> None:
        super().__init__(net, adapted, steps, lr, **options)
        for name, module in net.named_modules():
            if isinstance(module, DCNLayer):
                raise ValueError(f"layer {name!r} is a DCN layer; adapt this network with dcn_meta.DCN")

from __future__ import annotations

from torch import nn
from typing_extensions import Unpack

from dcn_kernels.nn import DCNLayer, task_batched
from dcn_meta.learners.drop_in import DropInLearner
from dcn_meta.learners.inner_loop import InnerOptions


class MAML(DropInLearner):
    """Model-agnostic meta-learning (Finn, Abbeel and Levine, 2017): adapts every trainable parameter of `net`.

    `net` is an ordinary module. The learner shares its parameters, so training one trains the other.
    The keywords are those of `InnerLoopLearner`.
    """

    def __init__(self, net: nn.Module, steps: int = 1, lr: float = 0.01, **options: Unpack[InnerOptions]) -> None:
        net = task_batched(net)
        for name, module in net.named_modules():
            if isinstance(module, DCNLayer):
                raise ValueError(f"layer {name!r} is a DCN layer; adapt this network with dcn_meta.DCN")
        adapted = {name: () for name, parameter in net.named_parameters() if parameter.requires_grad}
        super().__init__(net, adapted, steps, lr, **options)

"""What MAML, DCN and LEO need to adapt a network whose `forward` they did not write."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from dcn_kernels.nn import TaskScope
from dcn_kernels.nn.probe import Needs, can_probe, probe
from dcn_meta.learners.inner_loop import Adapted, InnerLoopLearner, InnerOptions


class DropInLearner(InnerLoopLearner):
    """Probes `net`, a result of `task_batched`, the first time it adapts in training and in evaluation."""

    def __init__(
        self,
        net: nn.Module,
        adapted: Mapping[str, tuple[int, ...]],
        steps: int,
        lr: float,
        **options: Unpack[InnerOptions],
    ) -> None:
        super().__init__(net, adapted, steps, lr, **options)
        self._needs: dict[bool, Needs] = {}

    def start(self, support: Tensor, targets: Tensor) -> Adapted:
        if self.training not in self._needs and can_probe(support):
            adapted = {name: self.net.get_parameter(name) for name in self.names}
            self._needs[self.training] = probe(self.net, adapted, support[0])
        return super().start(support, targets)

    def _outputs(self, x: Tensor, scope: TaskScope) -> Tensor:
        scope.contiguous, own_input = self._needs.get(self.training) or Needs()
        if own_input:
            x = x.clone(memory_format=torch.contiguous_format if scope.contiguous else torch.preserve_format)
        return super()._outputs(scope.returned(x), scope)

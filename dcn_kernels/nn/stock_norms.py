"""torch's norm layers, with each task's own weight and bias when a scope adapts them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as fn
from torch import Tensor, nn

from dcn_kernels.nn.norm import BatchNorm, NormPlan
from dcn_kernels.nn.scope import current_scope


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: bool) -> Tensor:
    """Scale and shift `[T*N, ...]` by each task's values, which span its trailing axes or else its channels."""
    scope = current_scope()
    y = scope.split(x)

    def aligned(parameter: Tensor) -> Tensor:
        ones = [1] * (x.dim() - 1 - parameter.dim())
        shape = (*ones, *parameter.shape) if trailing else (*parameter.shape, *ones)
        return scope.value(parameter).reshape(scope.tasks, 1, *shape)

    if weight is not None:
        y = y * aligned(weight)
    if bias is not None:
        y = y + aligned(bias)
    return y.flatten(0, 1)


class TaskGroupNorm(nn.GroupNorm):
    """`nn.GroupNorm` that a learner can adapt."""

    def forward(self, input: Tensor) -> Tensor:
        if not current_scope().adapts(self.weight, self.bias):
            return super().forward(input)
        return _affine(fn.group_norm(input.contiguous(), self.num_groups, eps=self.eps), self.weight, self.bias, False)


class TaskLayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` that a learner can adapt."""

    def forward(self, input: Tensor) -> Tensor:
        if not current_scope().adapts(self.weight, self.bias):
            return super().forward(input)
        return _affine(fn.layer_norm(input, self.normalized_shape, eps=self.eps), self.weight, self.bias, True)


class TaskRMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` that a learner can adapt."""

    def forward(self, x: Tensor) -> Tensor:
        if not current_scope().adapts(self.weight):
            return super().forward(x)
        return _affine(fn.rms_norm(x, self.normalized_shape, eps=self.eps), self.weight, None, True)


class _TaskInstanceNorm(nn.modules.instancenorm._InstanceNorm):
    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        if not current_scope().adapts(self.weight, self.bias):
            return super()._apply_instance_norm(input)
        own = self.training or not self.track_running_stats
        y = fn.instance_norm(input, self.running_mean, self.running_var, None, None, own, self.momentum or 0, self.eps)
        return _affine(y, self.weight, self.bias, False)


class TaskInstanceNorm1d(_TaskInstanceNorm, nn.InstanceNorm1d):
    """`nn.InstanceNorm1d` that a learner can adapt."""


class TaskInstanceNorm2d(_TaskInstanceNorm, nn.InstanceNorm2d):
    """`nn.InstanceNorm2d` that a learner can adapt."""


class TaskBatchNorm(BatchNorm):
    """What `task_batched` makes of torch's batch norms. It has their parameters and buffers, under the same names.

    It takes each task's own moments, or else the running ones, in training and evaluation alike, and updates none.
    """

    running_mean: Tensor | None
    running_var: Tensor | None
    of_images: bool
    _version = nn.BatchNorm2d._version

    @classmethod
    def adopt(cls, norm: Any, held: bool) -> None:
        """Turn one of torch's batch norms into this class. One `held` in evaluation mode keeps its running moments."""
        of_images = isinstance(norm, nn.BatchNorm2d)
        norm.__class__ = cls
        norm.channels, norm.of_images = norm.num_features, of_images
        norm.running = norm.activation = norm.pool = None
        norm.per_task = not (held and norm.running_var is not None)
        norm._keep_pretrained_moments()

    def plan(self, x: Tensor) -> NormPlan:
        plan = super().plan(x)
        if self.per_task or self.running_mean is None or self.running_var is None:
            if plan.samples == 1 and x.shape[2:].numel() == 1:
                raise ValueError("a batch norm needs more than one value per channel from each task, but got one")
            return plan
        return plan._replace(
            moments=torch.stack((self.running_mean, self.running_var)).expand(plan.scope.tasks, -1, -1)
        )

    def _keep_pretrained_moments(self) -> None:
        """A frozen norm uses its running moments, unless they have never left their starting values."""
        mean, variance = self.running_mean, self.running_var
        frozen = self.weight is not None and not any(each.requires_grad for each in self.parameters())
        if frozen and mean is not None and variance is not None and not mean.is_meta:
            self.per_task = self.per_task and not (mean.any() or (variance != 1).any())

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self._keep_pretrained_moments()

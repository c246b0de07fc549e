from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from dcn_kernels.nn import TaskScope, task_batched
from dcn_meta.learners.context import encode, generated_layers
from dcn_meta.learners.drop_in import DropInLearner
from dcn_meta.learners.inner_loop import Adapted, InnerOptions


@dataclass(frozen=True, kw_only=True)
class Encoded(Adapted):
    """`Adapted`, with what the encoders made of the support set. Each tensor is `[T, the codes of all layers]`."""

    mean: Tensor
    log_scale: Tensor
    initial: Tensor


class LEO(DropInLearner):
    """Latent embedding optimisation (Rusu et al., 2019), in the form that the DCN paper compares with.

    Each generated layer of `net` starts from a code that its own encoder draws for the task. The inner loop adapts
    those codes and `net`'s ordinary parameters, but not the generators. Evaluation uses means in place of samples.

    Args:
        encoders: One for each generated layer, in order. It maps embedded samples to `[samples, 2 * code_size]`, whose
            mean over a support set is the mean and the log-scale of the code's Gaussian.
        kl_weight: The weight of that Gaussian's divergence from the standard normal, as a mean over the codes' values.
        drift_weight: The weight of the squared distance that draws the initial codes toward the adapted ones.

    The other arguments are those of `InnerLoopLearner`.
    """

    def __init__(
        self,
        net: nn.Module,
        encoders: Sequence[nn.Module],
        steps: int = 1,
        lr: float = 0.01,
        *,
        kl_weight: float = 0.1,
        drift_weight: float = 1e-8,
        **options: Unpack[InnerOptions],
    ) -> None:
        net = task_batched(net)
        layers = {f"{name}.code": layer for name, layer in generated_layers(net).items()}
        if len(encoders) != len(layers):
            raise ValueError(f"the network has {len(layers)} generated layers, but there are {len(encoders)} encoders")
        fixed = {parameter for layer in layers.values() for parameter in layer.parameters()}
        names = [name for name, each in net.named_parameters() if each.requires_grad and each not in fixed]
        super().__init__(net, dict.fromkeys([*names, *layers], ()), steps, lr, **options)
        self.names, self.layers, self.encoders = names, layers, nn.ModuleList(encoders)
        self.kl_weight, self.drift_weight = kl_weight, drift_weight

    def start(self, support: Tensor, targets: Tensor) -> Encoded:
        sizes = [layer.code_size for layer in self.layers.values()]
        gaussians = [encode(encoder, support, size) for encoder, size in zip(self.encoders, sizes, strict=True)]
        mean, log_scale = (torch.cat(halves, 1) for halves in zip(*gaussians, strict=True))
        initial = torch.addcmul(mean, log_scale.exp(), torch.randn_like(mean)) if self.training else mean
        values = super().start(support, targets).values | dict(zip(self.layers, initial.split(sizes, 1), strict=True))
        return Encoded(values, support, mean=mean, log_scale=log_scale, initial=initial)

    def prepare(self, scope: TaskScope, state: Adapted) -> None:
        scope.generated = {layer: layer.generate(state.values[name]) for name, layer in self.layers.items()}

    def penalty(self, state: Adapted) -> Tensor:
        assert isinstance(state, Encoded)
        divergence = ((state.mean.square() + (2 * state.log_scale).expm1()) / 2 - state.log_scale).mean()
        adapted = torch.cat([state.values[name] for name in self.layers], 1).detach()
        return self.kl_weight * divergence + self.drift_weight * (state.initial - adapted).square().sum(1).mean()

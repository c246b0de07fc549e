from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from dcn_kernels.nn import GeneratedLayer
from dcn_kernels.tasks.runner import call_with
from dcn_meta.learners.context import gaussian, generated_layers, lent
from dcn_meta.learners.inner_loop import Adapted, InnerLoopLearner, InnerOptions, Weights
from dcn_meta.learners.inputs import Tasks


@dataclass(frozen=True, kw_only=True)
class Encoded(Adapted):
    """`Adapted`, with what the encoders made of the support set. Each tensor is `[T, the codes of all layers]`."""

    mean: Tensor
    log_scale: Tensor
    initial: Tensor


class LEO(InnerLoopLearner):
    """Latent embedding optimisation (Rusu et al., 2019), in the form that the DCN paper compares with.

    Each generated layer of `net` starts from a code that its own encoder draws for the task. The inner loop adapts
    those codes and `net`'s ordinary parameters, but not the generators. Evaluation uses means in place of samples.
    The code of layer `name` is the adapted tensor `name.code`.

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
        lr: float | Tensor = 0.01,
        *,
        adapted: str | Iterable[str] | None = None,
        kl_weight: float = 0.1,
        drift_weight: float = 1e-8,
        **options: Unpack[InnerOptions],
    ) -> None:
        super().__init__(net, adapted, steps, lr, **options)
        if len(encoders) != (count := len(generated_layers(net))):
            raise ValueError(f"the network has {count} generated layers, but there are {len(encoders)} encoders")
        self.encoders, self.kl_weight, self.drift_weight = nn.ModuleList(encoders), kl_weight, drift_weight

    def _code_sizes(self) -> dict[str, int]:
        return _code_sizes(generated_layers(self.net))

    def _adapted(self) -> dict[str, Tensor]:
        generators = {each for layer in generated_layers(self.net).values() for each in layer.parameters()}
        return self._selection.find(self.net, generators, self._code_sizes())

    def _rate_shapes(self, per_element: bool) -> dict[str, tuple[int, ...]]:
        sizes = {name: size for name, size in self._code_sizes().items() if self._selection.includes(name)}
        return super()._rate_shapes(per_element) | {
            name: (size,) if per_element else () for name, size in sizes.items()
        }

    def start(self, support: Tasks, targets: Tasks) -> Encoded:
        sizes = self._code_sizes()
        pairs = zip(self.encoders, sizes.values(), strict=True)
        gaussians = [gaussian(self._run_shared, encoder, support, size) for encoder, size in pairs]
        mean, log_scale = (torch.cat(halves, 1) for halves in zip(*gaussians, strict=True))
        initial = torch.addcmul(mean, log_scale.exp(), torch.randn_like(mean)) if self.training else mean
        codes = {name: code for name, code in _split(initial, sizes).items() if self._selection.includes(name)}
        return Encoded(super().start(support, targets).values | codes, mean=mean, log_scale=log_scale, initial=initial)

    def _rehearse_start(self, support: Any) -> Any:
        return [call_with(encoder, support) for encoder in self.encoders]

    def decode(self, state: Adapted) -> Weights:
        layers = generated_layers(self.net)
        pairs = zip(layers.items(), _codes(state, _code_sizes(layers)), strict=True)
        return lent({name: layer.generate(code, self.training and layer.training) for (name, layer), code in pairs})

    def prepare(self, state: Adapted) -> Weights:
        return self._query_weights(replace(state, decoded=self.decode(state)))

    def _query_weights(self, state: Adapted) -> Weights:
        codes = {name.removesuffix("tiles") + "code" for name in state.decoded}
        return {name: value for name, value in state.values.items() if name not in codes} | state.decoded

    def penalty(self, state: Adapted) -> Tensor:
        assert isinstance(state, Encoded)
        divergence = ((state.mean.square() + (2 * state.log_scale).expm1()) / 2 - state.log_scale).mean()
        adapted = torch.cat(_codes(state, self._code_sizes()), 1).detach()
        return self.kl_weight * divergence + self.drift_weight * (state.initial - adapted).square().sum(1).mean()


def _code_sizes(layers: dict[str, GeneratedLayer]) -> dict[str, int]:
    return {f"{name}.code": layer.code_size for name, layer in layers.items()}


def _split(codes: Tensor, sizes: dict[str, int]) -> dict[str, Tensor]:
    return dict(zip(sizes, codes.split(list(sizes.values()), 1), strict=True))


def _codes(state: Adapted, sizes: dict[str, int]) -> list[Tensor]:
    """Each layer's code. One that is not adapted is as it was drawn."""
    assert isinstance(state, Encoded)
    codes = state.values if sizes.keys() <= state.values.keys() else _split(state.initial, sizes) | state.values
    return [codes[name] for name in sizes]

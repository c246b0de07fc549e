from __future__ import annotations

from torch import Tensor, nn
from typing_extensions import Unpack

from dcn_kernels.nn import DCNLayer, TaskScope, task_batched
from dcn_kernels.nn.norm import initial_moments, track_moments
from dcn_meta.learners.drop_in import DropInLearner
from dcn_meta.learners.inner_loop import Adapted, InnerOptions

_MOMENTUM = 0.1


class DCN(DropInLearner):
    """A Decoder Choice Network: adapts the latent codes of `net`'s DCN layers, and its ordinary parameters.

    The decoder, the capsule weights and the weight norms are trained but not adapted. Each inner step makes its choices
    anew, and the queries reuse the last ones. `net` is an ordinary module, whose parameters the learner shares.
    The keywords are those of `InnerLoopLearner`.
    """

    moments: Tensor
    """The hidden norm's running moments `[steps + 1, 2, I]`: a row for each inner step, then one for the queries."""

    def __init__(self, net: nn.Module, steps: int = 1, lr: float = 0.01, **options: Unpack[InnerOptions]) -> None:
        net = task_batched(net)
        layers = {name: module for name, module in net.named_modules() if isinstance(module, DCNLayer)}
        if not layers:
            raise ValueError("the network has no DCN layer; dcn_kernels.nn.to_dcn returns a copy that has some")
        decoder = next(iter(layers.values())).decoder
        for name, layer in layers.items():
            if layer.decoder is not decoder:
                raise ValueError(f"layer {name!r} has a decoder of its own; a network's DCN layers must share one")
        fixed = {*decoder.parameters(), *(each for layer in layers.values() for each in (layer.gain, layer.shift))}
        latents = {layer.latent for layer in layers.values()}
        adapted = {
            name: (len(parameter), 1, 1) if parameter in latents else ()
            for name, parameter in net.named_parameters()
            if parameter.requires_grad and parameter not in fixed
        }
        super().__init__(net, adapted, steps, lr, **options)
        self.layers = list(layers.values())
        self.register_buffer("moments", initial_moments(steps + 1, decoder.width).to(decoder.glt))

    def prepare(self, scope: TaskScope, state: Adapted) -> None:
        running = self.moments[min(state.steps, len(self.moments) - 1)]
        latents = [scope.value(layer.latent) for layer in self.layers]
        hidden, moments = self.layers[0].decoder.hidden(latents, None if self.training else running)
        if self.training:
            track_moments(running, moments, sum(part[..., 0].numel() for part in hidden), _MOMENTUM)
        scope.hidden = dict(zip(self.layers, hidden, strict=True))

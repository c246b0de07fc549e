from __future__ import annotations

from collections.abc import Iterable
from typing import Unpack

from torch import Tensor, nn

from dcn_kernels import tasks
from dcn_kernels.nn import DCNLayer
from dcn_kernels.nn.norm import initial_moments, track_moments
from dcn_kernels.tasks import trees
from dcn_meta.learners.inner_loop import Adapted, InnerLoopLearner, InnerOptions, Weights
from dcn_meta.learners.inputs import Tasks

_MOMENTUM = 0.1


class DCN(InnerLoopLearner):
    """A Decoder Choice Network: adapts the latent codes of `net`'s DCN layers, and its ordinary parameters.

    The decoder, the capsule weights and the weight norms are trained but not adapted. Each inner step makes its choices
    anew, and the queries reuse the last ones. The arguments are those of `InnerLoopLearner`.
    """

    moments: Tensor
    """The hidden norm's running moments `[steps + 1, 2, I]`: a row for each inner step, then one for the queries."""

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
        decoder = self.layers[0].decoder
        self.register_buffer("moments", initial_moments(steps + 1, decoder.width).to(decoder.glt))

    @property
    def layers(self) -> list[DCNLayer]:
        return list(self._named_layers().values())

    def _named_layers(self) -> dict[str, DCNLayer]:
        layers = {name: module for name, module in self.net.named_modules() if isinstance(module, DCNLayer)}
        if not layers:
            raise ValueError("the network has no DCN layer; dcn_kernels.nn.to_dcn returns a copy that has some")
        for name, layer in layers.items():
            if layer.decoder is not next(iter(layers.values())).decoder:
                raise ValueError(f"layer {name!r} has a decoder of its own; a network's DCN layers must share one")
        return layers

    def _adapted(self) -> dict[str, Tensor]:
        layers = self.layers
        fixed = {x for layer in layers for x in (layer.gain, layer.shift, layer.running_choice)}
        return self._selection.find(self.net, fixed | set(layers[0].decoder.parameters()))

    def _rate_shapes(self, per_element: bool) -> dict[str, tuple[int, ...]]:
        """A rate for each code, not one for all of a layer's."""
        latents = {layer.latent for layer in self.layers}
        own = {name: (len(x), 1, 1) for name, x in self._adapted().items() if x in latents and not per_element}
        return super()._rate_shapes(per_element) | own

    def prepare(self, state: Adapted) -> Weights:
        layers = self._named_layers()
        hidden = {f"{name}.hidden": codes for name, codes in zip(layers, self._hidden(state, layers), strict=True)}
        return state.values | hidden | {f"{name}.choice": None for name in layers}

    def decode(self, state: Adapted) -> Weights:
        layers = self._named_layers()
        pairs = zip(layers.items(), self._hidden(state, layers), strict=True)
        return {f"{name}.tiles": layer.decode(hidden, state.choices[name]) for (name, layer), hidden in pairs}

    def _hidden(self, state: Adapted, layers: dict[str, DCNLayer]) -> Iterable[Tensor]:
        """Each layer's hidden codes. In training their norm spans the tasks."""
        running = self.moments[min(state.steps, len(self.moments) - 1)]
        latents = [state.values.get(f"{name}.latent".lstrip(".")) for name in layers]
        codes = [
            layer.latent.expand(state.tasks, -1, -1, -1) if latent is None else latent
            for layer, latent in zip(layers.values(), latents, strict=True)
        ]
        hidden, moments = next(iter(layers.values())).decoder.hidden(codes, None if self.training else running)
        if self.training:
            track_moments(running, moments, sum(part.shape[:-1].numel() for part in hidden), _MOMENTUM)
        return hidden

    def _choices(self, weights: Weights) -> dict[str, Tensor]:
        """A layer that the support set did not reach takes its running choice."""
        made = {name.removesuffix(".choice"): choice for name, choice in weights.items() if name.endswith(".choice")}
        return {
            name: self.net.get_buffer(f"{name}.running_choice") if choice is None else choice
            for name, choice in made.items()
            if f"{name}.hidden" in weights
        }

    def _first_choices(self, state: Adapted, support: Tasks) -> dict[str, Tensor]:
        norms = tasks.Norms(self.batch_norm, track=False)
        choices = self._run(self.prepare(state), support, norms, then=lambda _, weights: self._choices(weights))
        return trees.stack(choices) if isinstance(choices, list) else choices

    def _spans_tasks(self) -> bool:
        return True

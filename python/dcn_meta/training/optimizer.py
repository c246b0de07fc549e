"""torch's Adam over one flat buffer, so that clipping and the update are a few calls however many tensors there are."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from dcn_meta.training.settings import OptimizerSettings

_ALIGNMENT = 16  # elements: each tensor starts on a cache line, as it would in an allocation of its own


class Layout:
    """Where each of some tensors lies in a flat buffer. Views keep their tensor's memory format."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.size = 0
        self._places = []
        for tensor in tensors:
            self._places.append((tensor.shape, torch.empty_like(tensor, device="meta").stride(), self.size))
            self.size += -(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT

    def views(self, flat: Tensor) -> list[Tensor]:
        start = int(flat.storage_offset())
        return [flat.as_strided(shape, strides, start + offset) for shape, strides, offset in self._places]


class FlatAdam:
    """Adam or AMSGrad. It moves the parameters into `values`, and `step` reads their gradients from `gradient`."""

    def __init__(
        self, parameters: dict[str, nn.Parameter], rates: Sequence[nn.Parameter], settings: OptimizerSettings
    ) -> None:
        if not parameters:
            raise ValueError("the learner has no trainable parameter")
        if len(dtypes := {str(parameter.dtype) for parameter in parameters.values()}) > 1:
            raise ValueError(f"the trainable parameters must have one dtype, not {' and '.join(sorted(dtypes))}")
        rate_ids = {id(rate) for rate in rates}
        self.settings = settings
        self._names = sorted(parameters, key=lambda name: id(parameters[name]) in rate_ids)
        self.parameters = [parameters[name] for name in self._names]
        self.layout = Layout(self.parameters)
        self.values = self.parameters[0].new_zeros(self.layout.size)
        self._views = self.layout.views(self.values)
        self._gather()
        self.gradient = torch.zeros_like(self.values)
        self._moments = {
            name: torch.zeros_like(self.values) for name in ("mean", "square", "max_square")[: 2 + settings.amsgrad]
        }
        self._count = torch.zeros((), dtype=torch.float32, device=self.values.device)
        self.lr = torch.full_like(self._count, settings.lr)

        split = Layout([p for p in self.parameters if id(p) not in rate_ids]).size
        self._weights, self._rates = (
            [[flat[part]] for flat in (self.values, self.gradient, *self._moments.values())]
            for part in (slice(split), slice(split, None))
        )
        self._has_rates = split < self.layout.size

    def _gather(self) -> None:
        """Move in each parameter that is elsewhere. An RNN's `flatten_parameters` moves them out again."""
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.detach())

    def release(self) -> None:
        """Give each parameter memory of its own again, as those who save a model expect."""
        for parameter in self.parameters:
            parameter.data = parameter.detach().clone()

    def step(self) -> None:
        """Clip `gradient` in place and update the parameters. Nothing is read on the host."""
        settings = self.settings
        self._gather()
        if settings.clamp is not None:
            self.gradient.clamp_(-settings.clamp, settings.clamp)
        if settings.clip_norm is not None:
            norm = torch.linalg.vector_norm(self.gradient)
            self.gradient.div_(norm.div_(settings.clip_norm).clamp_(min=1))
        if self._has_rates:  # each update adds 1 to the count that it is given
            self._update(self._rates, self._count.clone(), self.lr * settings.rate_scale, 0.0)
        self._update(self._weights, self._count, self.lr, settings.weight_decay)

    def _update(self, group: list[list[Tensor]], count: Tensor, lr: Tensor, weight_decay: float) -> None:
        # The function, since making a `torch.optim.Adam` imports the compiler, which takes a second.
        values, gradient, mean, square, *max_square = group
        adam(
            values,
            gradient,
            mean,
            square,
            max_square[0] if max_square else [],
            [count],
            fused=True,
            lr=lr,
            beta1=self.settings.beta1,
            beta2=self.settings.beta2,
            weight_decay=weight_decay,
            eps=self.settings.eps,
            amsgrad=self.settings.amsgrad,
            maximize=False,
            decoupled_weight_decay=self.settings.decoupled,
        )

    def state(self) -> dict[str, Tensor]:
        """Views of all that the optimiser remembers, by parameter name: copy from them to save, into them to load."""
        state = {"count": self._count}
        for moment, flat in self._moments.items():
            for name, view in zip(self._names, self.layout.views(flat), strict=True):
                state[f"{moment}/{name}"] = view
        return state

"""Adaptation by gradient descent on all the tasks of a batch at once: what MAML, DCN and LEO share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypedDict

import torch
from torch import Tensor, nn

from dcn_kernels.nn import TaskScope
from dcn_meta.learners.base import Learner, Loss, check_samples, check_support, default_loss
from dcn_meta.learners.passes import has_task_norm, join_samples, run_tasks
from dcn_meta.learners.update_rule import Rates, UpdateRule


@dataclass(frozen=True)
class Adapted:
    """What the inner loop has learned of T tasks."""

    values: dict[str, Tensor]
    """Each adapted tensor, `[T, ...]`, by its name in the network."""
    support: Tensor
    """The embedded support set. Per-task norms take their moments from it."""
    steps: int = 0
    """The inner steps taken."""
    choices: dict[str, Tensor] = field(default_factory=dict)
    """Each DCN layer's choice among the decoder's heads, `[T, P, S]`, by the layer's name."""


class InnerOptions(TypedDict, total=False):
    """The keywords of `InnerLoopLearner`, which its subclasses pass on."""

    embedding: nn.Module | None
    eval_steps: int | None
    own_lr: Mapping[str, float] | None
    decay: float
    rates: Rates
    clip: float | None
    first_order: bool
    transductive: bool
    loss: Loss


class InnerLoopLearner(Learner[Adapted]):
    """Takes gradient steps on each task's support loss.

    In training mode the result is differentiable. In evaluation mode, or under `no_grad`, it keeps no graph.

    Args:
        net: The network that is adapted, made of task-aware layers.
        adapted: The names of the parameters to adapt, each with the shape of its learned rates.
        steps: Inner steps in training.
        lr: The inner rate. It, `decay`, `rates` and `clip` are those of `UpdateRule`.
        embedding: A network in front of `net` that is trained but not adapted.
        eval_steps: Inner steps in evaluation, if they differ.
        own_lr: The rates, or starting rates, of adapted tensors that do not take `lr`, by name.
        first_order: Treat the inner gradients as constants.
        transductive: Normalise the queries by their own moments, as the papers do, so that one query's answer depends
            on the others. By default the moments are those of the support set under the adapted weights.
        loss: The inner and outer loss.
    """

    def __init__(
        self,
        net: nn.Module,
        adapted: Mapping[str, tuple[int, ...]],
        steps: int,
        lr: float,
        *,
        embedding: nn.Module | None = None,
        eval_steps: int | None = None,
        own_lr: Mapping[str, float] | None = None,
        decay: float = 0.0,
        rates: Rates = "fixed",
        clip: float | None = None,
        first_order: bool = False,
        transductive: bool = False,
        loss: Loss = default_loss,
    ) -> None:
        super().__init__(loss)
        if not adapted:
            raise ValueError("the network has no trainable parameter to adapt")
        self.steps = _step_count("steps", steps)
        self.eval_steps = steps if eval_steps is None else _step_count("eval_steps", eval_steps)
        self.first_order, self.transductive = first_order, transductive
        self.embedding = nn.Identity() if embedding is None else embedding
        self.net, self.names = net, list(adapted)
        lrs = dict.fromkeys(adapted, lr) | dict(own_lr or {})
        if unknown := lrs.keys() - adapted.keys():
            raise ValueError(f"own_lr names {min(unknown)!r}, which is not adapted")
        self.rule = UpdateRule(list(adapted.values()), list(lrs.values()), decay, rates, clip).to(
            next(net.parameters())
        )
        self._has_task_norm = has_task_norm(net)

    def adapt(self, support_x: Tensor, support_y: Tensor, steps: int | None = None) -> Adapted:
        """Learn T tasks from inputs and targets `[T, N, ...]`, in `steps` steps if that is given."""
        check_support(support_x, support_y)
        steps = (self.steps if self.training else self.eval_steps) if steps is None else _step_count("steps", steps)
        tracked = self._tracks_gradients()
        with torch.inference_mode(False), torch.set_grad_enabled(tracked):
            support, targets = self._embed(_ordinary(support_x)), _ordinary(support_y)
            state, update = self.start(support, targets), self.rule.bind()
            if steps == 0:
                return replace(state, choices=self._run(state, support, {})[1])
            for step in range(steps):
                values = {name: _differentiable(value, tracked) for name, value in state.values.items()}
                with torch.enable_grad():
                    output, choices = self._run(replace(state, values=values), support, {})
                    loss = self.mean_loss(output, targets) * len(output)
                grads = torch.autograd.grad(
                    loss,
                    list(values.values()),
                    retain_graph=tracked,
                    create_graph=tracked and not self.first_order,
                    allow_unused=True,
                )
                values = dict(zip(values, update(list(values.values()), grads), strict=True))
                choices = choices if tracked else {name: choice.detach() for name, choice in choices.items()}
                state = replace(state, values=values, steps=step + 1, choices=choices)
        return state

    def predict(self, state: Adapted, query_x: Tensor) -> Tensor:
        check_samples("query_x", query_x, len(state.support))
        with torch.set_grad_enabled(self._tracks_gradients()):
            queries = self._embed(query_x)
            if self.transductive or not self._has_task_norm:
                return self._run(state, queries, state.choices)[0]
            shots = state.support.shape[1]
            return self._run(state, join_samples(state.support, queries), state.choices, shots)[0][:, shots:]

    def rate_parameters(self) -> list[nn.Parameter]:
        return list(self.rule.parameters())

    def start(self, support: Tensor, targets: Tensor) -> Adapted:
        """The state before any step, from the embedded support set: here, the network's own parameters."""
        return Adapted({name: _for_tasks(self.net.get_parameter(name), len(support)) for name in self.names}, support)

    def prepare(self, scope: TaskScope, state: Adapted) -> None:
        """Add to `scope` whatever the network's layers need in this pass besides their values."""

    def _run(
        self, state: Adapted, x: Tensor, choices: Mapping[str, Tensor], support: int | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The network's outputs on `[T, N, ...]`, and the choices that it made or was given."""
        values: dict[Tensor, Tensor] = {self.net.get_parameter(name): state.values[name] for name in self.names}
        scope = TaskScope(x.shape[0], x.shape[1], values, support)
        scope.choices = {self.net.get_submodule(name): choice for name, choice in choices.items()}
        self.prepare(scope, state)
        output = self._outputs(x, scope)
        made = (
            {name: scope.choices[m] for name, m in self.net.named_modules() if m in scope.choices}
            if scope.choices
            else {}
        )
        return output, made

    def _outputs(self, x: Tensor, scope: TaskScope) -> Tensor:
        return run_tasks(self.net, x, scope)

    def _embed(self, x: Tensor) -> Tensor:
        return self.embedding(x.flatten(0, 1)).unflatten(0, x.shape[:2])

    def _tracks_gradients(self) -> bool:
        return self.training and torch.is_grad_enabled()


def _step_count(name: str, steps: int) -> int:
    if not isinstance(steps, int) or steps < 0:
        raise ValueError(f"{name} must be an int of at least 0, got {steps!r}")
    return steps


def _ordinary(x: Tensor) -> Tensor:
    """`x`, copied if it was made under `inference_mode`, since autograd cannot save such tensors."""
    return x.clone() if x.is_inference() else x


def _differentiable(value: Tensor, tracked: bool) -> Tensor:
    return value if tracked and value.requires_grad else value.detach().requires_grad_()


def _for_tasks(parameter: Tensor, tasks: int) -> Tensor:
    """`parameter` for each task. Filters take the layout that `task_conv2d` reads, which updates then keep."""
    if parameter.dim() == 4:
        parameter = parameter.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1)
    return parameter.expand(tasks, *parameter.shape)

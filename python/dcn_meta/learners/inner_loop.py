"""Adaptation by gradient descent on all the tasks of a batch at once: what MAML, DCN and LEO share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from dcn_kernels import internals, tasks
from dcn_kernels.tasks import trees
from dcn_kernels.tasks.norms import Choice
from dcn_kernels.tasks.recompute import recomputed
from dcn_kernels.tasks.runner import call_with
from dcn_meta.learners import memory
from dcn_meta.learners.base import check_task
from dcn_meta.learners.inputs import Tasks, check_inputs, check_targets, ordinary
from dcn_meta.learners.losses import Loss, default_loss, mean_loss, takes_weights
from dcn_meta.learners.network import NetworkLearner, Statistics, in_a_row, rehearse_shared
from dcn_meta.learners.optimizers import SGD, Adam, Memory, Optimizer, find_optimizer
from dcn_meta.learners.selection import Selection
from dcn_meta.learners.update_rule import Rates, Update, UpdateRule

Weights = dict[str, Any]
"""What the network is lent for a pass, `[T, ...]` by name, as `dcn_kernels.tasks.run` takes it."""

_FIXED_SETTINGS = ("adapted", "own_lr", "decay", "rates", "per_element", "per_step", "clip", "optimizer")


@dataclass(frozen=True)
class Adapted:
    """What the inner loop has learned of T tasks."""

    values: dict[str, Tensor]
    """Each adapted tensor, `[T, ...]`, by its name in the network."""
    steps: int = 0
    """The inner steps taken."""
    choices: dict[str, Tensor] = field(default_factory=dict)
    """Each DCN layer's choice among the decoder's heads, `[T, P, S]`, by the layer's name."""
    memory: dict[str, Memory] = field(default_factory=dict)
    """What the inner optimiser remembers."""
    decoded: Weights = field(default_factory=dict)
    """The weights that DCN and generated layers answer queries with."""
    statistics: Statistics = field(default_factory=dict)
    """The support sets' means and variances under the adapted weights, `[T, 2, C]` by batch norm."""
    embedding_statistics: Statistics = field(default_factory=dict)

    @property
    def tasks(self) -> int:
        return len(next(iter(self.values.values())))


class InnerOptions(TypedDict, total=False):
    """The keywords of `InnerLoopLearner`, which its subclasses pass on."""

    embedding: nn.Module | None
    eval_steps: int | None
    own_lr: Mapping[str, float] | None
    decay: float
    rates: Rates
    per_element: bool
    per_step: bool
    optimizer: str | Optimizer
    clip: float | None
    first_order: bool
    step_weights: Sequence[float] | None
    batch_norm: Choice
    transductive: bool
    loss: Loss
    inner_loss: Loss | None


class InnerLoopLearner(NetworkLearner[Adapted]):
    """Takes gradient steps on each task's support loss.

    In training mode the result is differentiable. In evaluation mode, or under `no_grad`, it keeps no graph.

    Args:
        net: The network that is adapted: any module. The learner uses it, not a copy.
        adapted: Names or shell patterns of the tensors to adapt, or None for every trainable parameter.
        steps: Inner steps in training.
        lr: The inner learning rate. It, `own_lr`, `decay`, `rates` and `clip` are those of `UpdateRule`.
        embedding: A network in front of `net` that is trained but not adapted.
        eval_steps: Inner steps in evaluation, if they differ.
        per_element: Learn a rate for each element, as Meta-SGD does, and not one for each tensor.
        per_step: Learn rates for each inner step.
        optimizer: `sgd`, `momentum`, `adam`, or an `SGD` or `Adam` of `dcn_meta.learners`.
        first_order: Treat the inner gradients as constants.
        step_weights: In training, the weight in `meta_loss` of the query loss after each inner step.
        loss: The outer loss, and the inner one unless `inner_loss` is given.

    The other arguments are those of `NetworkLearner`.
    """

    def __init__(
        self,
        net: nn.Module,
        adapted: str | Iterable[str] | None,
        steps: int,
        lr: float | Tensor,
        *,
        embedding: nn.Module | None = None,
        eval_steps: int | None = None,
        own_lr: Mapping[str, float] | None = None,
        decay: float = 0.0,
        rates: Rates = "fixed",
        per_element: bool = False,
        per_step: bool = False,
        optimizer: str | Optimizer = "sgd",
        clip: float | None = None,
        first_order: bool = False,
        step_weights: Sequence[float] | None = None,
        batch_norm: Choice = "auto",
        transductive: bool = False,
        loss: Loss = default_loss,
        inner_loss: Loss | None = None,
    ) -> None:
        super().__init__(batch_norm, transductive, loss)
        self._selection = Selection(net, adapted)
        self.steps = _step_count("steps", steps)
        self.eval_steps = None if eval_steps is None else _step_count("eval_steps", eval_steps)
        self.first_order, self.step_weights, self.inner_loss = first_order, step_weights, inner_loss
        self._check_step_weights()
        self.embedding = nn.Identity() if embedding is None else embedding
        self.net = net
        if (per_element or per_step) and rates == "fixed":
            raise ValueError("per_element and per_step are for learned rates: pass rates='learned' or 'log'")
        if not (shapes := self._rate_shapes(per_element)):
            raise ValueError("the network has no trainable parameter to adapt")
        rows = max(steps, 1) if per_step else None
        rule = UpdateRule(shapes, lr, own_lr or {}, decay, rates, rows, clip, find_optimizer(optimizer))
        self.rule = rule if rule.lr is None else rule.to(next(iter([*net.parameters(), *net.buffers()])))

    @property
    def lr(self) -> float | Tensor:
        """The inner learning rate. Setting it starts learned rates afresh."""
        return self.rule.base_lr

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_SETTINGS and "rule" in self.__dict__.get("_modules", ()) and self._is_built_in():
            raise AttributeError(f"{name} is set when the learner is made; make a new one on the same network")
        if name == "lr":
            self.rule.set_lr(value)
        else:
            super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Any:
        """`net` keeps its own modes, which say what its batch norms do. Evaluation switches it for each pass alone."""
        modes = [(module, module.training) for module in self.net.modules()]
        super().train(mode)
        for module, training in () if mode else modes:
            module.training = training
        return self

    # What a method may override.

    def start(self, support: Tasks, targets: Tasks) -> Adapted:
        """The state before any step, from the embedded support set: here, the network's own tensors."""
        return Adapted(tasks.expand(self.net, trees.count_tasks("the support set", support) or 0, self._adapted()))

    def prepare(self, state: Adapted) -> Weights:
        """What the network is lent for an inner step."""
        return state.values

    def decode(self, state: Adapted) -> Weights:
        """What it is lent for the queries, besides its own adapted tensors."""
        return {}

    def _adapted(self) -> dict[str, Tensor]:
        return self._selection.find(self.net)

    def _rate_shapes(self, per_element: bool) -> dict[str, tuple[int, ...]]:
        return {name: tuple(x.shape) if per_element else () for name, x in self._adapted().items()}

    def _query_weights(self, state: Adapted) -> Weights:
        return state.values | state.decoded

    def _choices(self, weights: Weights) -> dict[str, Tensor]:
        """What to keep of a pass, from one task's weights as it left them."""
        return {}

    def _first_choices(self, state: Adapted, support: Tasks) -> dict[str, Tensor]:
        """The choices of a state that has taken no step."""
        return {}

    # The interface.

    def adapt(
        self, support_x: Tasks, support_y: Tasks, steps: int | None = None, *, state: Adapted | None = None
    ) -> Adapted:
        """Learn T tasks, in `steps` steps if that is given. With `state`, go on from there."""
        support_x, count = check_inputs("support_x", support_x, state.tasks if state else None)
        support_y = check_targets("support_y", support_y, count)
        if steps is None:
            steps = self.steps if self.training or self.eval_steps is None else self.eval_steps
        with self._tracking():
            descent = _Descent(self, ordinary(support_x), ordinary(support_y), _step_count("steps", steps), state)
            list(descent.take_steps())
            return descent.finish(descent.state)

    def predict(self, state: Adapted, query_x: Tasks) -> Tasks:
        query_x, _ = check_inputs("query_x", query_x, state.tasks)
        with self._tracking():
            return self._run(self._query_weights(state), self._embed_queries(state, query_x), self._query_norms(state))

    def module(self, state: Adapted, task: int = 0) -> nn.Module:
        """One task's predictor: a copy of `net`, after one of `embedding` if there is one."""
        check_task(task, state.tasks)
        net = self._standalone(self.net, task, state.statistics, self._query_weights(state), shared=False)
        return in_a_row(self._standalone(self.embedding, task, state.embedding_statistics), net)

    def rate_parameters(self) -> list[nn.Parameter]:
        return list(self.rule.parameters())

    # The outer objective.

    def _objective(self, *batch: Tasks) -> Tensor:
        support_x, support_y, query_x, query_y = batch
        if self.step_weights is not None and self.training:
            return self._multi_step_objective(*batch)
        if type(self).predict is not InnerLoopLearner.predict:
            return super()._objective(*batch)
        state = self.adapt(support_x, support_y)
        with self._tracking():
            return self._penalized(self._query_loss(state, self._embed_queries(state, query_x), query_y), state)

    def _multi_step_objective(self, support_x: Tasks, support_y: Tasks, query_x: Tasks, query_y: Tasks) -> Tensor:
        weights = self._check_step_weights()
        with self._tracking():
            descent = _Descent(self, support_x, support_y, self.steps, None, each_step=True)
            queries, losses = self._embed_queries(descent.state, query_x), []

            def query_loss(state: Adapted) -> tuple[Tensor, Tensor]:
                loss = self._query_loss(descent.finish(state), queries, query_y)
                return loss, loss

            for step, (_, weight) in enumerate(zip(descent.take_steps(), weights, strict=True)):
                if weight:
                    losses.append(weight * descent.call(step, partial(query_loss, descent.state))[0])
            return self._penalized(torch.stack(losses).sum(), descent.state)

    def _check_step_weights(self) -> list[float]:
        if self.step_weights is None:
            return []
        weights = list(map(float, self.step_weights))
        if len(weights) != self.steps or not any(weights):
            raise ValueError(f"step_weights needs one weight for each of {self.steps} steps, not all 0; got {weights}")
        return weights

    def _query_loss(self, state: Adapted, queries: Tasks, targets: Tasks) -> Tensor:
        weights, norms = self._query_weights(state), self._query_norms(state)
        return self._loss(self.loss, weights, state.values, queries, targets, norms, "query_y")[0]

    # Passes.

    def _embed_queries(self, state: Adapted, query_x: Tasks) -> Tasks:
        return self._run_shared(self.embedding, ordinary(query_x), state.embedding_statistics)[0]

    def _query_norms(self, state: Adapted) -> tasks.Norms:
        return tasks.Norms(self.batch_norm, state.statistics, track=False)

    def _run(self, weights: Weights, x: Tasks, norms: tasks.Norms, *others: Any, then: Any = None) -> Any:
        return tasks.run(self.net, weights, x, *others, then=then, norms=norms, evaluate=not self.training)

    def _loss(
        self, loss: Loss, weights: Weights, values: Weights, x: Tasks, y: Tasks, norms: tasks.Norms, name: str
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean over tasks of `loss`, and the choices made. Any loss but the default runs within its task's pass."""
        keywords = {"weights": values} if loss is not default_loss and takes_weights(loss) else {}

        def score(output: Any, held: Weights, target: Any = None, keywords: Any = None) -> tuple[Any, Any]:
            return output if loss is default_loss else loss(output, target, **keywords).mean(), self._choices(held)

        found = self._run(weights, x, norms, *(() if loss is default_loss else (y, keywords)), then=score)
        if isinstance(found, list):
            found = trees.TaskList(first for first, _ in found), trees.stack([choices for _, choices in found])
        if loss is default_loss:
            return mean_loss(loss, found[0], y, name), found[1]
        return (torch.stack(found[0]) if isinstance(found[0], list) else found[0]).mean(), found[1]

    def _can_replay(self, batch: tuple[Tasks, ...]) -> bool:
        is_plain = type(self.rule.optimizer) in (SGD, Adam) and isinstance(self.step_weights, list | tuple | None)
        return is_plain and super()._can_replay(batch)

    def _rehearse(self, support_x: Any, support_y: Any, query_x: Any, *query_y: Any) -> Any:
        def one_pass(x: Any, loss: Loss, *target: Any) -> Any:
            output = call_with(self.net, x)
            if loss is default_loss or not target:
                return output
            return output, loss(output, *target, **({"weights": self._adapted()} if takes_weights(loss) else {}))

        support, queries = (rehearse_shared(self.embedding, x) for x in (support_x, query_x))
        with torch.enable_grad():
            inner = one_pass(support, self.loss if self.inner_loss is None else self.inner_loss, support_y)
        return inner, one_pass(queries, self.loss, *query_y), self._rehearse_start(support)

    def _rehearse_start(self, support: Any) -> Any:
        """The same for the networks that `start` runs."""

    # Memory.

    def _passes(self) -> int:
        return max(self.steps, 1) if not self.first_order else 1

    def _cost(self, support_x: Tasks, support_y: Tasks) -> memory.Cost:
        """Each step also makes new weights, from a gradient of the same size."""
        cost = super()._cost(support_x, support_y)
        return cost._replace(size=cost.size + 2 * sum(x.nbytes for x in self._adapted().values()))

    def _one_pass(self, support_x: Tasks, support_y: Tasks) -> object:
        return list(_Descent(self, support_x, support_y, 1, None).take_steps())

    def _shared_networks(self) -> list[nn.Module]:
        return [net for net in self.children() if net is not self.net]


class _Descent:
    """One run of a learner's inner loop."""

    def __init__(
        self, learner: InnerLoopLearner, x: Tasks, y: Tasks, steps: int, state: Adapted | None, each_step: bool = False
    ) -> None:
        """With `each_step`, `take_steps` pauses after every step."""
        self._learner, self._targets, self._has_task_norm = learner, y, True
        self._tracked, self._device = torch.is_grad_enabled(), trees.tensors(x)[0].device
        is_long = self._tracked and not learner.first_order and steps > memory.KEPT_STEPS
        cost = learner._cost(x, y) if is_long else memory.Cost()
        self._support, statistics = learner._run_shared(learner.embedding, x)
        self.state = replace(state or learner.start(self._support, y), embedding_statistics=statistics)
        if not self.state.values:
            raise ValueError("the network has no trainable parameter to adapt")
        size = 0 if each_step or not is_long else sum(x.nbytes for x in self.state.values.values()) // self.state.tasks
        spans = memory.recomputed_spans(cost, steps, self.state.tasks, size)
        self._recomputed = spans[-1].stop if spans else 0
        self._spans = spans + [range(step, step + 1) for step in range(self._recomputed, steps)]

    def take_steps(self) -> Iterator[Tensor]:
        """Advances `state`, and gives the support loss of the step last taken."""
        update = self._learner.rule(self.state.values.keys())
        for span in self._spans:
            self.state, loss = self.call(span.start, partial(self._steps, self.state, update, len(span)))
            yield loss.detach()

    def call(self, step: int, function: Callable[[], tuple[Any, Tensor]]) -> tuple[Any, Tensor]:
        """`function()`, which belongs to `step`, and gives a result and a loss."""
        return recomputed(function, self._learner, self._device) if step < self._recomputed else function()

    def _steps(self, state: Adapted, update: Update, count: int) -> tuple[Adapted, Tensor]:
        for _ in range(count):
            state, loss = self._step(state, update)
        return state, loss

    def _step(self, state: Adapted, update: Update) -> tuple[Adapted, Tensor]:
        learner = self._learner
        # Running statistics follow the first pass alone, whose weights are the network's own.
        norms = tasks.Norms(learner.batch_norm, track=learner.training and state.steps == 0)

        def total_loss(values: Weights) -> tuple[Tensor, Any]:
            weights = learner.prepare(replace(state, values=values))
            loss = learner.loss if learner.inner_loss is None else learner.inner_loss
            mean, choices = learner._loss(loss, weights, values, self._support, self._targets, norms, "support_y")
            return mean * state.tasks, (mean.detach(), choices)

        values, grads, (loss, choices) = _gradients(total_loss, state.values, self._tracked, learner.first_order)
        self._has_task_norm = norms.per_task
        values, remembered = update(values, grads, state.memory, state.steps)
        choices = choices if self._tracked else trees.map_tensors(Tensor.detach, choices)
        return replace(state, values=values, steps=state.steps + 1, choices=choices, memory=remembered), loss

    def finish(self, state: Adapted) -> Adapted:
        """`state` with all that queries need. Batch norms take one more pass over the support set."""
        learner = self._learner
        if state.steps == 0:
            state = replace(state, choices=learner._first_choices(state, self._support))
        state = replace(state, decoded=learner.decode(state), statistics={})
        if learner.transductive or not self._has_task_norm:
            return state
        norms = tasks.Norms(learner.batch_norm, measure=True, track=learner.training and state.steps == 0)
        learner._run(learner._query_weights(state), self._support, norms, then=lambda output, _: trees.tensors(output))
        return replace(state, statistics=norms.measured)


def _gradients(function: Any, values: Weights, tracked: bool, first_order: bool) -> tuple[Weights, Weights, Any]:
    """`values`, the gradient by them of the first result of `function(values)`, and its second result."""
    if internals.transforms_active():
        grads, extra = torch.func.grad(function, has_aux=True)(values)
        return values, trees.map_tensors(Tensor.detach, grads) if first_order else grads, extra
    values = {name: x if tracked and x.requires_grad else _leaf(x) for name, x in values.items()}
    with torch.enable_grad():
        loss, extra = function(values)
    if not loss.requires_grad:
        raise ValueError("the inner loss does not depend on any adapted tensor")
    create_graph = tracked and not first_order
    grads = torch.autograd.grad(loss, [*values.values()], None, tracked, create_graph, allow_unused=True)
    return values, dict(zip(values, grads, strict=True)), extra


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


def _step_count(name: str, steps: int) -> int:
    if not isinstance(steps, int) or steps < 0:
        raise ValueError(f"{name} must be an int of at least 0, got {steps!r}")
    return steps

"""Calls of a learner, repeated without Python or autograd, and without being asked.

What a user's code does can depend on anything. So each call first rehearses that code once, on one task, and a
recording is used only if the rehearsal makes the very calls that it made when the recording began. A learner
made only of torch's layers and ours needs no more rehearsals, for as long as nothing in it is replaced.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels import internals
from dcn_kernels.graphs.capture import Captured
from dcn_kernels.graphs.cuda import is_capturing
from dcn_kernels.graphs.trace import Trace, Untraceable
from dcn_kernels.nn import DCNLayer, GeneratedLayer
from dcn_kernels.tasks import trees
from dcn_kernels.tasks.norms import NORMS, STOCK_FORWARDS
from dcn_kernels.tasks.runner import as_written, keeps_tensors
from dcn_kernels.tasks.snapshots import Attributes, Circumstances, exclusive
from dcn_kernels.tasks.weights import Assigned, Place
from dcn_meta.learners.groups import Finished, can_finish_early, outer_gradients, reach
from dcn_meta.learners.stock import Stock

PATIENCE = 2
"""How many calls of one kind run as they are before any is rehearsed."""

_MOST_KINDS = 4
_RECORDING_CALLS, _WORTHWHILE = 3, 20

_log = logging.getLogger("dcn_kernels.replays")

Batch = tuple[Any, ...]


class _Outsider(Exception):
    """The loss depends on a tensor that needs a gradient and is not a parameter of the learner."""


class _Kind:
    """The calls of one method on one layout of inputs."""

    def __init__(self) -> None:
        self.plain_calls, self.patience = 0, PATIENCE
        self.rehearsals = self.replays = 0
        self.trace: Trace | None = None
        self.captured: Captured[Any] | None = None
        self.stock: Stock | None = None
        self.may_be_stock = True

    def back_off(self) -> None:
        """Drops the recording. Unless it has paid for itself, the next attempt comes much later."""
        if self.captured:
            self.captured._drop()
        self.patience = PATIENCE if self.replays >= _WORTHWHILE else 8 * self.patience
        self.trace, self.captured, self.plain_calls, self.rehearsals, self.replays = None, None, 0, 0, 0
        self.stock, self.may_be_stock = None, True


class Replays:
    def __init__(self) -> None:
        self._kinds: dict[Any, _Kind] = {}
        self.active = False
        """Whether the last call was a replay."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Replays, ()

    def call(self, learner: Any, method: Callable[..., Any], batch: Batch) -> Any:
        """`method(*batch)`. If the learner tracks gradients, that is a scalar."""
        self.active = False
        tracked, inputs = learner._tracks_gradients(), trees.tensors(batch)
        if not learner.replay or internals.is_observed() or not _can_record(inputs):
            return method(*batch)
        key = method.__name__, learner.training, tracked, trees.layout(batch)
        with exclusive:
            kind = self._kinds[key] = self._kinds.pop(key) if key in self._kinds else _Kind()
            if len(self._kinds) > _MOST_KINDS:
                self._kinds.pop(next(iter(self._kinds))).back_off()
            if kind.plain_calls < kind.patience:
                kind.plain_calls += 1
            elif (result := self._replayed(kind, learner, method, batch, inputs)) is not None:
                return result
        return method(*batch)

    def _replayed(
        self, kind: _Kind, learner: Any, method: Callable[..., Any], batch: Batch, inputs: list[Tensor]
    ) -> Any:
        """None if the call must run as it is."""
        tracked, device = learner._tracks_gradients(), inputs[0].device
        is_stock = kind.stock is not None and kind.stock.unchanged()
        circumstances = Circumstances(learner, device, may_draw=not is_stock)
        parameters = [each for each in circumstances.parameters if each.requires_grad] if tracked else []
        is_possible = (kind.captured or learner._can_replay(batch)) and can_finish_early(parameters, device)
        is_possible = is_possible and all(each.is_cpu or type(each) is nn.Parameter for each in parameters)  # `_alias`
        trace = kind.trace if is_possible and is_stock else None
        if is_possible and not is_stock and (parameters or not tracked):
            # Two real rehearsals must agree first: what a trace cannot see differs between them.
            trace = _rehearse(learner, batch, circumstances, kind.trace if kind.rehearsals > 1 else None)
            if trace is not None:
                trace.calls.append(list(map(id, parameters)))
        if trace is None or (kind.trace is not None and trace.calls != kind.trace.calls):
            kind.back_off()
            return None
        if kind.captured is None:
            kind.trace, kind.captured = trace, Captured(_as_step(learner, method, batch, parameters), is_ours=True)
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(tracked):
                result, grads = kind.captured(*inputs)
        except _Outsider:
            kind.back_off()
            with circumstances.again():  # or running statistics would be updated twice
                return method(*batch)
        except Exception:  # running it as it is gives the proper error, if there is one
            kind.back_off()
            circumstances.reseed()
            return None
        self.active = kind.captured.active
        kind.rehearsals, kind.replays = kind.rehearsals + 1, kind.replays + self.active
        if not self.active:
            kind.stock = None
        elif kind.may_be_stock and not is_stock:
            kind.stock = Stock.of(learner)
            kind.may_be_stock = kind.stock is not None
        if kind.captured.obstacle or kind.rehearsals - kind.replays > _RECORDING_CALLS:
            _log.info("%s is not replayed: %s", type(learner).__name__, kind.captured.obstacle or "it keeps changing")
            kind.back_off()

        def with_graph() -> list[Tensor | None]:
            with circumstances.again():
                return outer_gradients(method(*batch), parameters, create_graph=True)

        return Finished.apply(result, grads, with_graph, *parameters) if tracked else result


def _can_record(inputs: list[Tensor]) -> bool:
    if not inputs or (device := inputs[0].device).type not in ("cpu", "cuda") or is_capturing(device):
        return False
    return all(x.device == device and not x.requires_grad for x in inputs)


def _as_step(
    learner: nn.Module, method: Callable[..., Any], batch: Batch, parameters: list[nn.Parameter]
) -> Callable[..., Any]:
    """`method` and its gradient, as a function of the batch's tensors."""
    layout = trees.map_tensors(lambda x: x.new_empty(0), batch)

    def step(*inputs: Tensor) -> tuple[Any, list[Tensor | None]]:
        first_node, aliases = internals.next_node_number(), {id(each): _alias(each) for each in parameters}
        tables = [internals.tensor_tables(module)[0] for module in learner.modules()]
        places = (((table, key), aliases.get(id(x), x), x) for table in tables for key, x in table.items())
        with Assigned((place, alias) for place, alias, x in places if alias is not x):
            result = method(*trees.with_tensors(layout, inputs))
        if not parameters:
            return result, []
        leaves, is_older = reach(result, first_node)
        if is_older:
            raise _Outsider
        others = list(map(weakref.ref, leaves - set(aliases.values())))
        grads, value = outer_gradients(result, list(aliases.values())), result.detach()
        del result, leaves  # with them goes any leaf that the network made, to take derivatives by its input
        if any(other() is not None for other in others):
            raise _Outsider
        return value, grads

    return step


def _alias(parameter: nn.Parameter) -> nn.Parameter:
    """On a GPU, a new leaf on the same memory. An earlier loss ties the parameter's gradient to the caller's stream."""
    if not parameter.is_cuda:
        return parameter
    alias = nn.Parameter(parameter.detach())
    vars(alias).update(vars(parameter))
    return alias


def can_rehearse(modules: list[nn.Module]) -> bool:
    """False if they have code that a rehearsal would run once too often."""
    return not any(internals.has_hooks(module) or module in keeps_tensors for module in modules)


def _rehearse(learner: Any, batch: Batch, circumstances: Circumstances, earlier: Trace | None) -> Trace | None:
    """The torch calls that the user's code makes on one task. None if it does anything that a replay would not."""
    try:
        try:
            trace = _trace(learner, batch, circumstances.modules, earlier)
        finally:
            has_drawn = circumstances.reseed()
        if has_drawn:
            raise Untraceable("it draws from Python's or NumPy's random generator")
    except Exception as error:
        _log.info("%s is not replayed: %s", type(learner).__name__, str(error))
        return None
    return trace


def _trace(learner: Any, batch: Batch, modules: list[nn.Module], earlier: Trace | None) -> Trace:
    if not can_rehearse(modules):
        raise Untraceable("it has hooks, or keeps tensors of its passes")
    tracked = learner._tracks_gradients()
    with as_written(), torch.inference_mode(False), torch.set_grad_enabled(tracked):
        inputs = earlier.inputs if earlier else [x[0].clone() for x in trees.tensors(batch)]
        task = trees.with_tensors(batch, inputs)
        with Trace(inputs, earlier) as trace, Assigned(_for_rehearsal(modules, learner.training)):
            attributes = Attributes(modules)
            try:
                results = learner._rehearse(*task)
            finally:
                changes = attributes.restore()
    trace.note(results)
    if changes:
        raise Untraceable(f"it sets its attribute {changes[0][1]}")
    return trace


def _for_rehearsal(modules: list[nn.Module], training: bool) -> Iterator[tuple[Place, Any]]:
    """The modes that the modules have in a real pass, and stand-ins for what such a pass lends them or changes."""
    for module in modules:
        if not training or (isinstance(module, NORMS) and type(module).forward in STOCK_FORWARDS):
            yield (vars(module), "training"), False
        elif isinstance(module, NORMS):
            buffers = internals.tensor_tables(module)[1]
            yield from (((buffers, name), x.clone()) for name, x in buffers.items() if x is not None)
        if isinstance(module, DCNLayer | GeneratedLayer):
            yield (vars(module), "tiles"), next(module.parameters()).new_zeros(module.form.size)

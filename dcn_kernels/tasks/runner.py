"""One forward pass of a module for a batch of tasks: under `vmap` where that is the same as a loop, else as one."""

from __future__ import annotations

import gc
import logging
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels import internals
from dcn_kernels.tasks import trees
from dcn_kernels.tasks.axis import SharedTarget, TaskAxis, Unbatchable
from dcn_kernels.tasks.norms import NormLedger, Norms
from dcn_kernels.tasks.pending import resolved
from dcn_kernels.tasks.router import Router
from dcn_kernels.tasks.snapshots import Attributes, exclusive, host_draws, is_state, own_generators
from dcn_kernels.tasks.trees import TaskList
from dcn_kernels.tasks.weights import Assigned, Place, find_places

_KEEPS_TENSORS = "it, or its loss, keeps tensors of the pass in a list or a dict"

_log = logging.getLogger("dcn_kernels.tasks")

keeps_tensors: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The networks that have been seen to store a tensor of their forward pass in a container."""

Arguments = tuple[Any, Any, Any, Any]
"""The weights, the input, the arguments of `then`, and the norms' given statistics."""


def run(
    net: nn.Module,
    weights: Mapping[str, Tensor | None],
    x: Any,
    *others: Any,
    then: Callable[..., Any] | None = None,
    norms: Norms | None = None,
    evaluate: bool = False,
) -> Any:
    """Runs `net` on T tasks, each with its own weights. Autograd works on the result to any order.

    Equal to stacking, for each task t, `then(functional_call(net, weights[t], x[t]), weights[t], *others[t])`.

    Args:
        net: Any module.
        weights: Values `[T, ...]` for some of its parameters, buffers or attributes, by name.
        x: A tensor `[T, ...]`; a dict of them, which `net` gets as keywords; a tuple of them, which it gets in order;
            or a list with one such input for each task, if the tasks differ in shape.
        others: Further arguments of `then`, such as targets, in the same forms.
        then: Gets one task's output, weights and `others`, straight after its forward pass. By default, the output.
        norms: What batch norms do. By default, what they would in that loop.
        evaluate: Whether to run `net` in evaluation mode. `norms` goes by the modes that it has before.

    Returns:
        A tree of tensors `[T, ...]`, or a list of T trees if `x` is a list. Any part of the tree whose shape differs
        among the tasks is a list too.

    Example:
        >>> weights = expand(net, len(x))
        >>> losses = run(net, weights, x, y, then=lambda output, weights, y: mse_loss(output, y))
        >>> grads = torch.autograd.grad(losses.sum(), list(weights.values()), create_graph=True)
    """
    x, others, norms = trees.as_tasks(x), tuple(map(trees.as_tasks, others)), norms or Norms()
    named = {"x": x, "weights": dict(weights), **{f"others[{i}]": other for i, other in enumerate(others)}}
    counts = {name: count for name, tree in named.items() if (count := trees.count_tasks(name, tree)) is not None}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise ValueError(f"the arguments must all be of the same tasks, and of at least one; their numbers: {counts}")
    grad_enabled = torch.is_grad_enabled()
    with exclusive, as_written(), torch.set_grad_enabled(grad_enabled):
        runner = _Runner(net, named["weights"], then, norms, evaluate, max(counts.values()))
        result, norms.measured = runner.run((named["weights"], x, others, norms.given))
    if not grad_enabled and runner.kept_graph:
        result, norms.measured = trees.map_tensors(Tensor.detach, (result, norms.measured))
    return result


@contextmanager
def as_written() -> Iterator[None]:
    """Turns off compiled code, which has no second derivative, and transformer layers' path for stock weights."""
    is_compiler_loaded = "torch._dynamo" in sys.modules and not torch.compiler.is_compiling()
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.compiler.set_stance("force_eager") if is_compiler_loaded else nullcontext():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


class _Runner:
    """Each way to run returns the results and the measured statistics."""

    def __init__(
        self, net: nn.Module, weights: Mapping[str, Any], then: Any, norms: Norms, evaluate: bool, tasks: int
    ) -> None:
        self.net, self.then, self.tasks = net, then, tasks
        self.modules = dict(net.named_modules())
        self.places = find_places(net, self.modules, weights)
        self.ledger = NormLedger(norms, self.modules)
        self.modes = [((vars(module), "training"), False) for module in self.modules.values()] if evaluate else []
        switched = (module for module in self.modules.values() if evaluate and module.training)
        self.with_own_train = [module for module in switched if type(module).train is not nn.Module.train]
        self.grad_enabled, self.kept_graph = torch.is_grad_enabled(), False
        self.spreads = False

    def run(self, arguments: Arguments) -> tuple[Any, Any]:
        is_listed = isinstance(arguments[1], TaskList)
        with Assigned(self.modes):
            with Assigned(self.ledger.overrides()):
                found = self._try_together(arguments)
                if found is None and not self.ledger.spans_tasks:
                    found = self._in_turn(arguments)
            found = found or self._joined(arguments)
        self.ledger.update_running()
        results, measured = found
        if isinstance(results, TaskList):
            results, measured = results if is_listed else trees.stack(results), trees.stack(measured)
        return results, measured

    def _try_together(self, arguments: Arguments) -> tuple[Any, Any] | None:
        """None if the tasks cannot run together. The network is then as it was before."""
        attributes, can_fuse = Attributes(self.modules.values()), not (internals.transformed() or internals.traced())
        for fuse in (True, False) if can_fuse else (False,):
            try:
                if any(internals.has_hooks(module, pre_hooks=False) for module in self.modules.values()):
                    raise Unbatchable("it has hooks, which must see each task's own tensors")
                if self.net in keeps_tensors:
                    raise Unbatchable(_KEEPS_TENSORS)
                if trees.is_stacked(arguments):
                    return self._together(arguments, self.tasks, fuse, attributes)
                return self._by_shape(arguments, fuse, attributes)
            except Exception as error:  # if it is the network's own fault, the loop raises it again
                error.__traceback__ = None  # through the router it is a cycle, which keeps callers' tensors alive
                attributes.restore()
                self.ledger.batches.clear()
                if isinstance(error, SharedTarget) and not self.spreads:
                    self.spreads = True
                    return self._try_together(arguments)
                if not fuse or isinstance(error, Unbatchable):
                    self.reason = str(error)
                    _log.info("%s runs one task at a time: %s", type(self.net).__name__, error)
                    break
                _log.info("%s runs unfused: %s", type(self.net).__name__, error)
        return None

    def _together(self, arguments: Arguments, tasks: int, fuse: bool, attributes: Attributes) -> tuple[Any, Any]:
        arguments = arguments if fuse else _in_plain_layout(arguments)
        with internals.vmap_scope(tasks):
            axis = TaskAxis(tasks)
            weights, inputs = map(trees.tensors, arguments[:2])
            router = Router(axis, self.ledger, fuse, inputs, weights, self._own_tensors, self.spreads)
            found = self._batched_call(router, inputs, arguments, attributes)
            self.ledger.begin(None)
            if router.escaped():
                gc.collect(1)  # garbage in a cycle does not count
            if escaped := router.escaped():
                for x in escaped:  # as a loop would leave it
                    with axis.outside():
                        internals.become(x, axis.take(x)[-1])
                keeps_tensors.add(self.net)
                raise Unbatchable(_KEEPS_TENSORS)
        return found

    def _batched_call(self, router: Router, inputs: list[Tensor], arguments: Arguments, attributes: Attributes) -> Any:
        axis, generators = router.axis, own_generators(self.modules.values())
        draws = host_draws(generators)
        result = self._call(router, inputs, *trees.map_tensors(axis.give, arguments))
        if router.error is not None:
            raise router.error
        if host_draws(generators) != draws:
            raise Unbatchable("it draws from Python's or NumPy's random generator")
        if any(map(trees.is_opaque, trees.leaves(result))):
            raise Unbatchable("it returns an object that is not a tree of tensors")
        changes = attributes.changes()
        if any(map(is_state, changes)):
            raise Unbatchable("it changes its own buffers or counters")
        result, kept = trees.map_tensors(resolved, (result, [table[key] for table, key in changes]))
        with axis.outside():
            for (table, key), value in zip(changes, kept, strict=True):  # a loop leaves the last task's
                if axis.varies(*trees.tensors(value)):
                    table[key] = trees.map_tensors(lambda y: axis.take(y)[-1], value)
            return trees.map_tensors(axis.take, (result, self.ledger.measured))

    def _own_tensors(self) -> Iterator[Tensor]:
        for module in self.modules.values():
            for table in internals.tensor_tables(module):
                yield from (x for name, x in table.items() if x is not None and name != "num_batches_tracked")

    def _by_shape(self, arguments: Arguments, fuse: bool, attributes: Attributes) -> tuple[Any, Any]:
        """Tasks of unequal shapes: those that are alike run together."""
        tasks, alike = trees.unstack(arguments, self.tasks), defaultdict(list)
        for index, task in enumerate(tasks):
            alike[trees.layout(task)].append(index)
        if len(alike) > 1 and self.ledger.spans_tasks:
            raise Unbatchable("they differ in shape")
        found: dict[int, Any] = {}
        for members in alike.values():
            together = self._together(trees.stack([tasks[index] for index in members]), len(members), fuse, attributes)
            found.update(zip(members, trees.unstack(together, len(members)), strict=True))
        return _transposed([found[index] for index in range(self.tasks)])

    def _in_turn(self, arguments: Arguments) -> tuple[Any, Any]:
        found = []
        for task in trees.unstack(arguments, self.tasks):
            weights, inputs = map(trees.tensors, task[:2])
            router = Router(TaskAxis(), self.ledger, False, [], weights, list)
            found.append((self._call(router, inputs, *_in_plain_layout(task)), self.ledger.measured))
        return _transposed(found)

    def _joined(self, arguments: Arguments) -> tuple[Any, Any]:
        """The samples of all tasks as one batch, for norms that span them."""
        _, x, others, _ = arguments
        tasks = trees.unstack(x, self.tasks)
        joined = trees.stack(tasks, torch.cat) if isinstance(x, TaskList) else trees.map_tensors(_folded, x)
        if self.places or self.ledger.needs_router or not trees.is_stacked(joined):
            raise ValueError(
                f"the batch norms of {type(self.net).__name__} take all the tasks as one batch, but these tasks must "
                f"run one at a time: {self.reason}. Pass batch_norm='support' to give each task its own statistics"
            )
        sizes, output = [len(trees.tensors(task)[0]) for task in tasks], call_with(self.net, _copied(joined))
        if any(y.shape[:1] != (sum(sizes),) for y in trees.tensors(output)):
            raise ValueError("a network whose batch norms span the tasks must return a row for each sample")
        if self.then is None and not isinstance(x, TaskList):
            return trees.map_tensors(lambda y: y.unflatten(0, (self.tasks, -1)), output), {}
        outputs = trees.unstack(trees.map_tensors(lambda y: TaskList(y.split(sizes)), output), self.tasks)
        pairs = zip(outputs, trees.unstack(others, self.tasks), strict=True)
        return _transposed([(self.then(y, {}, *rest) if self.then else y, {}) for y, rest in pairs])

    def _call(self, router: Router, inputs: list[Tensor], weights: Any, x: Any, others: Any, given: Any) -> Any:
        """One forward pass, and `then`."""
        self.ledger.begin(given)
        self._drop_caches()
        with torch.set_grad_enabled(self.grad_enabled), router:
            if not self.grad_enabled and any(each.requires_grad and each.is_leaf for each in inputs):
                router.takes_derivatives()
            with Assigned((place, weights[name]) for place, name in self.places), Assigned(self._weight_caches()):
                output = call_with(self.net, x)
                weights = {name: table[key] for (table, key), name in self.places}
            result = output if self.then is None else self.then(output, weights, *others)
            self.kept_graph |= torch.is_grad_enabled()
        self._drop_caches()
        return result

    def _weight_caches(self) -> Iterator[tuple[Place, Any]]:
        """A recurrent layer lists the weights that it is lent. After the pass it is to list its own again."""
        for module in self.modules.values():
            if isinstance(module, nn.RNNBase):
                yield from (((vars(module), key), vars(module)[key]) for key in internals.RNN_CACHES)
                yield (vars(module), "flatten_parameters"), lambda: None  # for cuDNN, which does not run

    def _drop_caches(self) -> None:
        """A module may cache something of its weights in evaluation, and forget it in its own `train`."""
        for module in self.with_own_train:
            with Assigned(self.modes):
                module.train()


def call_with(net: nn.Module, x: Any) -> Any:
    """`net` on one task's input."""
    if isinstance(x, dict):
        return net(**x)
    return net(*x) if type(x) is tuple else net(x)


def _copied(x: Any) -> Any:
    """An input that the network may write to, in the layout that `view` needs."""
    return trees.map_tensors(lambda y: y.clone(memory_format=torch.contiguous_format), x)


def _in_plain_layout(arguments: Arguments) -> Arguments:
    weights, x, others, given = arguments
    weights, others = trees.map_tensors(Tensor.contiguous, (weights, others))
    return weights, _copied(x), others, given


def _folded(x: Tensor) -> Tensor:
    return x.flatten(0, 1)


def _transposed(pairs: list[tuple[Any, Any]]) -> tuple[TaskList, TaskList]:
    return TaskList(first for first, _ in pairs), TaskList(second for _, second in pairs)

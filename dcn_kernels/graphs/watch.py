"""Watching a step run, to learn whether repeating its tensor operations would do what the step does."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dcn_kernels import internals
from dcn_kernels.internals import address, tensors_in
from dcn_kernels.tasks.snapshots import exclusive

Reads = dict[int, tuple[nn.Module, set[str]]]
"""By its id, each module and the names of the attributes that were read of it."""

aten = torch.ops.aten
_EXPORTS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_QUESTIONS = {aten.is_same_size, aten.promote_types, aten.result_type}  # of shapes and dtypes alone
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}

TOO_LARGE = "it is too large to gain"
_READS_VALUES = "it reads a tensor's values on the host"


@contextmanager
def _noting_reads(reads: Reads) -> Iterator[None]:
    """Collects the attributes that are read of each module, by its `forward` or by any other code."""

    def noted(module: nn.Module, name: str) -> Any:
        reads.setdefault(id(module), (module, set()))[1].add(name)
        return object.__getattribute__(module, name)

    with exclusive:
        nn.Module.__getattribute__ = noted  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del nn.Module.__getattribute__


class _Functions(TorchFunctionMode):
    """Sees what never reaches the dispatcher: reads of values by the host, and the leaves that a step uses."""

    def __init__(self) -> None:
        super().__init__()
        self.reads_values = False
        self.leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        listed = func in _FROM_LISTS and list(tensors_in([each for each in args if not isinstance(each, Tensor)]))
        self.reads_values |= func in _EXPORTS or bool(listed)
        self.leaves.update((id(x), x) for x in tensors_in(args) if x.requires_grad and x.is_leaf)
        return func(*args, **(kwargs or {}))


class _Tally:
    """The bytes of those of some storages that are still alive."""

    def __init__(self) -> None:
        self.total = 0

    def add(self, storage: torch.UntypedStorage) -> None:
        self._change(storage.nbytes())
        weakref.finalize(storage, self._change, -storage.nbytes())

    def _change(self, size: int) -> None:
        self.total += size


class Watch(TorchDispatchMode):
    """Runs a step once, seeing each operator below autograd. Its temporaries may take `max_bytes` at once."""

    def __init__(self, device: torch.device, max_bytes: float = math.inf) -> None:
        super().__init__()
        self.device, self._max_bytes, self._bytes = device, max_bytes, _Tally()
        self.obstacle: str | None = None
        """Why the step cannot be repeated."""
        self.outside: dict[int, object] = {}
        """The memory that the step used but did not allocate, held so that no other takes its address."""
        self.leaves: list[Tensor] = []
        """Those in that memory that take a gradient."""
        self.reads: Reads = {}
        self.optimizers: set[Optimizer] = set()
        self._own = {0}
        self._constant: set[int] = set()  # the memory whose values are the same in every call
        self._numbers: dict[int, Tensor] = {}  # Python's, which `vmap` makes CPU tensors; a launch takes them by value
        self._generators: list[torch.Generator] = []  # besides torch's own
        self._knows_generators = False
        self._random_state = self._generator_states()

    def follow(self, earlier: Watch) -> None:
        """From now on, only the random generators that an earlier call used may be drawn from, and none may be set."""
        self._generators, self._knows_generators = earlier._generators, True
        self._random_state = self._generator_states()

    @property
    def repeatable(self) -> bool:
        return self.obstacle is None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds

    def run[Result](self, step: Callable[[], Result]) -> Result:
        with (
            register_optimizer_step_pre_hook(lambda optimizer, *_: self.optimizers.add(optimizer)),
            _noting_reads(self.reads),
            _Functions() as functions,
            self,
        ):
            result = step()
        self._check_generator()
        if functions.reads_values:
            self.obstacle = self.obstacle or _READS_VALUES
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        if self.device.type == "cuda" and any(group.get("capturable") is False for group in groups):
            self.obstacle = self.obstacle or "its optimiser was made without capturable=True"
        self.leaves = [x for x in functions.leaves.values() if self.repeatable and address(x) not in self._own]
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.repeatable or func.namespace in ("profiler", "prim"):
            return func(*args, **kwargs)
        if is_random := torch.Tag.nondeterministic_seeded in func.tags:
            self._check_generator()
            for each in (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)):
                self._follow_generator(each)
        result = func(*args, **kwargs)
        if is_random:
            self._random_state = self._generator_states()
        inputs, outputs = list(tensors_in((args, *kwargs.values()))), list(tensors_in(result))
        self.obstacle = self.obstacle or self._find_obstacle(func, args, inputs, outputs, result)
        if self.repeatable:
            if func is aten.lift_fresh.default:
                inputs = []
            self.use(inputs)
            known = set(map(address, inputs))
            fresh = [y for y in outputs if address(y) not in known]
            self._own.update(map(address, fresh))
            for y in fresh:
                self._bytes.add(y.untyped_storage())
            if self._bytes.total > self._max_bytes:
                self.obstacle = TOO_LARGE
            self._follow_constants(func, inputs, outputs)
            self.note(func, args, kwargs, result, fresh)
        return result

    def _follow_constants(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Values are constant if they come from factories such as `arange` alone. The kernels write to `empty` ones."""
        is_unknown = torch.Tag.nondeterministic_seeded in func.tags or "empty" in func.__name__
        if self._are_constant(inputs) and not is_unknown:
            self._constant.update(map(address, outputs))
        else:
            may_write = func._schema.is_mutable or "batch_norm" in func.__name__
            self._constant.difference_update(map(address, outputs + inputs if may_write else outputs))

    def _are_constant(self, tensors: list[Tensor]) -> bool:
        """Never on a GPU, where a graph cannot wait for any value."""
        return self.device.type == "cpu" and self._constant.issuperset(map(address, tensors))

    def use(self, tensors: list[Tensor]) -> None:
        self.outside.update((address(x), x.untyped_storage()) for x in tensors if address(x) not in self._own)

    def note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, fresh: list[Tensor]) -> None:
        """Told of each operator that can be repeated, and of those of its outputs that are in new memory."""

    def _generator_states(self) -> list[Tensor]:
        on_gpu = [torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu, *(each.get_state() for each in self._generators)]

    def _follow_generator(self, generator: torch.Generator) -> None:
        if not any(internals.same_generator(generator, each) for each in self._generators):
            self._generators.append(generator)
            if self._knows_generators:
                self.obstacle = self.obstacle or "it makes a random generator"

    def _check_generator(self) -> None:
        """Setting the generator's state, as activation checkpointing does, is not an operator."""
        if not all(map(torch.equal, self._random_state, self._generator_states())):
            self.obstacle = self.obstacle or "it sets the random generator's state"

    def _find_obstacle(
        self, func: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor], result: Any
    ) -> str | None:
        """None if an operator only fills dense tensors, in a way that their values cannot redirect."""
        if any(x.layout != torch.strided or x._is_zerotensor() for x in inputs + outputs):
            return f"{func} has a tensor that is not dense"
        if func is aten._to_copy.default and not inputs and result.device != self.device:
            self._numbers[id(result)] = result
            return None
        if torch.Tag.pointwise in func.tags:
            inputs = [x for x in inputs if id(x) not in self._numbers]
        if other := next((x.device for x in inputs + outputs if x.device != self.device), None):
            return f"{func} has a tensor on {other}"  # a graph would freeze its value, or could not copy it
        if func is aten.lift_fresh.default:  # memory that cannot be resized is an array's, which Python may change
            is_constant = self.device.type == "cpu" and result.untyped_storage().resizable()
            return None if is_constant else "it makes a tensor from Python's values"
        if func.overloadpacket in _QUESTIONS or (inputs and self._are_constant(inputs)):
            return None
        if func is aten.index.Tensor:
            by_values = any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
        else:
            by_values = torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags
        return _READS_VALUES if by_values or not (result is None or isinstance(result, Tensor | tuple | list)) else None

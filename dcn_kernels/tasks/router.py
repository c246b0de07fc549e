"""The function mode that sees each torch call of a network, and decides what runs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as fn
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from dcn_kernels import internals
from dcn_kernels.ops.task_norm import task_norm
from dcn_kernels.tasks import trees, written_out
from dcn_kernels.tasks.axis import SharedTarget, TaskAxis, Unbatchable, Unfusable
from dcn_kernels.tasks.blocks import Conv, Normed
from dcn_kernels.tasks.elementwise_routes import EITHER_PENDING
from dcn_kernels.tasks.fusing_routes import FUSING_ROUTES, NORM_FUNCTIONS
from dcn_kernels.tasks.norms import NormLedger
from dcn_kernels.tasks.pending import METADATA, Block, Pending, ask, modes, resolved
from dcn_kernels.tasks.routes import ROUTES

# Whether these share memory with their input depends on its layout.
_RESHAPES = {
    *(getattr(Tensor, name) for name in ("reshape", "reshape_as", "flatten", "ravel", "contiguous")),
    *(torch.reshape, torch.flatten, torch.ravel),
}
_OURS = {Tensor, Pending, torch.nn.Parameter}
_SAVE_AS_IT_IS = Tensor.detach, lambda x: x
_DROPOUTS = {fn.dropout, fn.scaled_dot_product_attention, fn.multi_head_attention_forward}
_EXPORTS = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}  # after which the router cannot see writes
_FACTORIES = {
    getattr(owner, form.format(name))
    for owner, form in ((torch, "{}"), (torch, "{}_like"), (Tensor, "new_{}"))
    for name in ("zeros", "ones", "empty", "full")
}
_VIEWS: dict[Any, Any] = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}
_NUMPY_NAMES = {"x": "input", "a": "input", "x1": "input", "x2": "other"}  # keywords that torch takes too
_READ_LAYOUT = {Tensor.stride, Tensor.as_strided, torch.as_strided, torch.view_as_complex}
_WRITERS = {"__setitem__", "__set__", *(f"__i{name}__" for name in ("and", "or", "xor", "lshift", "rshift", "mod"))}
_WRITERS |= {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "pow")}


class Router(TorchFunctionMode):
    """Follows one forward pass.

    With `fuse`, results wait for the ops that can join them, and images stay channels last. It then raises `Unfusable`
    before the network does anything that could show the difference.

    Args:
        inputs: Tensors that the network may not write to while `fuse` is on, since they were not copied for it.
        weights: The tasks' own weights.
        own_tensors: Gives the network's parameters and buffers. A write to one, or to a weight, needs a loop.
        spreads: Whether each task gets its own of a tensor that the network makes, as with `torch.zeros`.
    """

    def __init__(
        self,
        axis: TaskAxis,
        ledger: NormLedger,
        fuse: bool,
        inputs: list[Tensor],
        weights: list[Tensor],
        own_tensors: Callable[[], Iterable[Tensor]],
        spreads: bool = False,
    ) -> None:
        super().__init__()
        self.spreads = spreads
        self.axis, self.ledger, self.has_weights, self._weights = axis, ledger, bool(weights), weights
        self.fuses, self._inputs, self._own_tensors = fuse, inputs, own_tensors
        self._relaid = fuse and (any(x.dim() == 5 for x in weights) or not all(x.is_contiguous() for x in inputs))
        self._aliased: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pending: list[weakref.ref[Pending]] = []
        self._results: list[weakref.ref[Tensor]] = []
        self._hooks, self._grad_enabled = internals.saved_tensor_hooks(), torch.is_grad_enabled()
        self.error: Exception | None = None
        """What a torch function raised. The network may have caught it, and gone on differently from a loop."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _OURS.issuperset(types) and any(map(internals.overrides_functions, set(types) - _OURS)):
            return NotImplemented  # the subclass says what the call means, and its own calls come back here
        kwargs = kwargs or {}
        if kwargs and isinstance(func, BuiltinFunctionType) and (func in FUSING_ROUTES or func in ROUTES):
            kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
        if func in METADATA:
            return ask(func, args, kwargs)
        try:
            if internals.saved_tensor_hooks() not in (self._hooks, _SAVE_AS_IT_IS):
                self._undo_checkpoint()
            return _as_given(self._noted(self._route(func, Pending in types, args, kwargs)), args)
        except Exception as error:
            self.error = error
            raise

    def _undo_checkpoint(self) -> None:
        """Activation checkpointing would run the network again without the tasks' weights, so it is turned off."""
        if self.axis.is_batched and self.ledger.spans_tasks and not self.has_weights:
            raise Unbatchable("it uses activation checkpointing")
        internals.replace_saved_tensor_hooks(self._hooks or _SAVE_AS_IT_IS)

    def _noted(self, result: Any) -> Any:
        if self.axis.is_batched:
            for x in result if isinstance(result, tuple) else (result,):
                if type(x) is Tensor:
                    self._results.append(weakref.ref(x))
        return result

    def escaped(self) -> list[Tensor]:
        """The results of the pass that something still holds. They are of no use once its `vmap` has ended."""
        self._resolve_pending()
        return [x for reference in self._results if (x := reference()) is not None and self.axis.varies(x)]

    def _resolve_pending(self) -> None:
        waiting, self._pending = self._pending, []
        for reference in waiting:
            if (pending := reference()) is not None:
                self._noted(pending.resolve())

    def _route(self, func: Any, has_pending: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _DROPOUTS and not self.axis.is_batched and internals.in_function_forward():
            return func(*args, **kwargs)  # a reentrant checkpoint's backward pass will draw torch's masks again
        innermost = self.axis.is_innermost()
        if (route := FUSING_ROUTES.get(func)) and (innermost or func in NORM_FUNCTIONS):
            result = route(
                self, *args[:1], *(args[1:] if func in EITHER_PENDING else resolved(args[1:])), **resolved(kwargs)
            )
            if result is not NotImplemented:
                return result
        if has_pending:
            args, kwargs = resolved(args), resolved(kwargs)
        if innermost and (route := ROUTES.get(func)) and (result := route(self, *args, **kwargs)) is not NotImplemented:
            return result
        if innermost and self.axis.is_batched and hasattr(func, "for_tasks"):
            return self._for_tasks(func, args)
        if func in _EXPORTS:
            self._resolve_pending()
        if self.axis.is_batched and (target := write_target(func, args, kwargs)) is not None:
            self.check_write(target)
            if not self.axis.varies(*trees.tensors(target)) and self.axis.varies(*trees.tensors((args, kwargs))):
                raise SharedTarget("it writes each task's values to a tensor that the tasks share")
        if self.spreads and innermost and func in _FACTORIES and not kwargs.keys() & {"out", "requires_grad"}:
            return self._in_each_task(func(*args, **kwargs))
        if func is fn.scaled_dot_product_attention:  # the other backends have no second derivative
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs)
        if func is fn.layer_norm and not innermost:
            return written_out.layer_norm(*args, **kwargs)
        if plain := written_out.WRITTEN_OUT.get(func):
            with self:
                return plain(*args, **kwargs)
        return self._keeping_aliases(func, args, kwargs) if self._relaid else func(*args, **kwargs)

    def _for_tasks(self, func: Any, args: Any) -> Tensor:
        """Calls a function made by `for_one_task`."""
        (batched, count), axis = func.for_tasks, self.axis
        if not axis.varies(*args[:count]) or axis.varies(*(x for x in args[count:] if isinstance(x, Tensor))):
            return func(*args)
        with axis.outside():
            y = batched(*map(axis.take, args[:count]), *args[count:])
            self._relaid |= self.fuses and not y.is_contiguous()
            return axis.give(y if self.fuses else y.contiguous())

    # Layouts and writes.

    def _keeping_aliases(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls `func` on tensors that may be channels last where a loop's would not be."""
        if func in _READ_LAYOUT:
            raise Unfusable(f"it calls {func.__name__}")
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            if func not in _VIEWS or isinstance(args[-1], torch.dtype):
                raise
            return self.watch_alias(args[0], _VIEWS[func](*args, **kwargs))
        return self.watch_alias(args[0], result) if func in _RESHAPES and args and args[0].dim() > 2 else result

    def watch_alias(self, x: Tensor, y: Tensor) -> Tensor:
        """Notes that a loop may differ on whether `x` and `y` share memory, and returns `y`."""
        if self.fuses:
            self._aliased.update(memory for memory in map(internals.storage, (x, y)) if memory is not None)
        return y

    def check_write(self, target: Any) -> None:
        """Raises unless writing to `target` does what it would in a loop."""
        for x in trees.tensors(target) if target is not None else ():
            memory = internals.storage(x)
            if memory in self._own_memory:
                raise Unbatchable("it writes to its own parameters or buffers")
            if self.fuses and (memory in self._aliased or any(memory is internals.storage(y) for y in self._inputs)):
                raise Unfusable("it writes to its input, or to a reshaped image")
            self._resolve_pending()

    def _in_each_task(self, x: Tensor) -> Tensor:
        if self.axis.varies(x) or x.layout != torch.strided:
            return x
        with self.axis.outside():
            return self.axis.give(self.axis.take(x).clone())

    @cached_property
    def _own_memory(self) -> set[Any]:
        return set(map(internals.storage, (*self._weights, *self._own_tensors()))) - {None}

    def takes_derivatives(self) -> None:
        """The network is about to call autograd, which must work even in a pass that keeps no graph."""
        if not self._grad_enabled:
            torch.set_grad_enabled(True)

    # Fusion.

    def compute(self, block: Block) -> Tensor:
        if not self.axis.is_innermost():
            raise Unfusable("a result was still pending when the network entered a transform, or returned")
        with self.axis.outside():
            y = block.compute(self.axis, self.ledger)
            self._relaid |= self.fuses and not y.is_contiguous()
            return self.axis.give(y if self.fuses else _in_torchs_layout(y, self.axis.take(_input_of(block))))

    def defer(self, block: Block) -> Tensor:
        """The result of `block`, pending if more can be fused into it."""
        if not self.fuses:
            return self.compute(block)
        x, convolves = _input_of(block), isinstance(block, Conv) or isinstance(block.x, Conv)
        autocast = modes(x).autocast if convolves and x.dtype != torch.float64 else None
        pending = Pending.of(block, x, autocast or x.dtype, self.compute)
        self._pending.append(weakref.ref(pending))
        return pending

    def open_block(self, x: Tensor) -> Block | None:
        """What `x` is the result of, if another op can still join it."""
        return x.block if type(x) is Pending and x.value is None and x.modes == modes(x) else None

    def extend(self, x: Any, block: Block, inplace: bool) -> Tensor:
        if not inplace:
            return self.defer(block)
        x.block = block
        return x

    def normalize(self, block: Any) -> Tensor:
        if not self.axis.is_innermost():
            return _normalize_in_transform(block._replace(x=resolved(block.x)), self.ledger)
        conv = self.open_block(block.x)
        return self.defer(block._replace(x=conv if isinstance(conv, Conv) else resolved(block.x)))


def _input_of(block: Block) -> Tensor:
    return block.x.x if isinstance(block.x, Conv) else block.x


def _in_torchs_layout(y: Tensor, x: Tensor) -> Tensor:
    """The result of a convolution or a norm of `x` is channels last if `x` is. Both are `[T, ...]`."""
    if x.dim() in (5, 6) and not x[0].is_contiguous() and x[0].movedim(1, -1).is_contiguous():
        return y.movedim(2, -1).contiguous().movedim(-1, 2)
    return y.contiguous()


def _as_given(result: Any, args: Any) -> Any:
    """A function that returns its argument, as `contiguous` may, returns the very object that the network has."""
    return args[0] if args and type(args[0]) is Pending and result is not None and result is args[0].value else result


def write_target(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What a call writes to."""
    name = getattr(func, "__name__", "").partition(".")[0]  # an operator's has its overload's after it
    if name in _WRITERS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        return args[0] if args else list(kwargs.values())[:1]
    return kwargs.get("out")


def _normalize_in_transform(block: Normed, ledger: NormLedger) -> Tensor:
    """A norm inside a transform that the network has entered, where the task axis is out of reach."""
    x, moments = block.x, block.call.given
    assert isinstance(x, Tensor)
    if moments is None:
        moments = torch.stack(torch.var_mean(x, (0, *range(2, x.dim())), correction=0)[::-1])
        if block.call.key is not None:
            ledger.measured[block.call.key] = moments
    images = x if x.dim() == 4 else x.reshape(*x.shape[:2], -1, 1)
    weight = torch.ones_like(moments[0]) if block.weight is None else block.weight
    bias = torch.zeros_like(weight) if block.bias is None else block.bias
    options: dict[str, Any] = {"eps": block.eps, "activation": block.activation, "pool": block.pool}
    y = task_norm(images[None], weight[None], bias[None], moments[None], **options)[0]
    return y.reshape(block.shape).contiguous()

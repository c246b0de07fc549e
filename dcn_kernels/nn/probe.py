"""A trial run that shows whether a network's own code is right on a batch of tasks, and what it needs to be."""

from __future__ import annotations

import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dcn_kernels.nn.convert import TASK_LAYERS, WAY_OUT, is_task_layer
from dcn_kernels.nn.dcn_layers import DCNLayer
from dcn_kernels.nn.generated import GeneratedLayer
from dcn_kernels.nn.norm import BatchNorm, initial_moments
from dcn_kernels.nn.scope import TaskScope, Weights, current_scope
from dcn_kernels.nn.twin import label

_TASKS, _SAMPLES = 3, 4
_KEEP_APART = (
    "Tasks share the batch axis, so keep the samples first and take no statistics over them, "
    "or put that part in the learner's `embedding`"
)


class Needs(NamedTuple):
    """What a network's code asks of its tensors. The defaults suit any network."""

    contiguous: bool = True
    """It calls `view`, which channels-last memory would break."""
    own_input: bool = True
    """It writes to its input."""


def can_probe(x: Tensor) -> bool:
    """Whether values can be read here: not while tracing, transforming or capturing a graph."""
    return not (
        torch.compiler.is_compiling()
        or x.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def probe(net: nn.Module, adapted: Mapping[str, Tensor], x: Tensor) -> Needs:
    """Run the result of `task_batched` on samples like `x` `[N, ...]`, and leave no trace in buffers or generators.

    Two runs give the middle one of three tasks the same inputs and weights, and its neighbours different ones. Raises
    a `ValueError` if its outputs differ, or if an `adapted` parameter is read instead of its values in the tasks.
    """
    x = x[:_SAMPLES].detach()
    with _undone(net, x.device):
        middle, *others = (_task(adapted, x, level) for level in (2, 1, 4))
    first, second = (_Trial(net, adapted).run([other, middle, other]) for other in others)
    if _differ(first.seen[-1][1], second.seen[-1][1]):
        place = next(where for (where, a), (_, b) in zip(first.seen, second.seen, strict=False) if _differ(a, b))
        raise ValueError(f"one task's result depends on the others, starting with {place}. {_KEEP_APART}")
    return first.needs


def _task(adapted: Mapping[str, Tensor], x: Tensor, level: int) -> list[Tensor]:
    """Inputs near `x`, then weights near the network's. Noise opens the paths that zero weights would hide."""
    x = torch.lerp(x, torch.rand_like(x), 0.25) * (level / 4) if x.is_floating_point() else x.roll(level)
    return [x, *(w.detach() + torch.randn_like(w) * (0.01 + 0.1 * w.detach().abs()) for w in adapted.values())]


def _differ(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not a.is_floating_point() or not a.numel():
        return not torch.equal(a, b)
    a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
    return bool((a - b).abs().max() > torch.finfo(a.dtype).eps ** (2 / 3) * a.abs().max())


@contextmanager
def _undone(net: nn.Module, device: torch.device) -> Iterator[None]:
    """Put back the network's buffers and every global random generator."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for buffers in (module._buffers for module in net.modules()):
            stack.callback(buffers.update, dict(buffers))
            buffers.update({name: value.clone() for name, value in buffers.items() if value is not None})
        yield


class _Trial(TorchFunctionMode):
    """One run, watching every module and every torch function."""

    def __init__(self, net: nn.Module, adapted: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.net, self.adapted = net, adapted
        self.names = {id(parameter): name for name, parameter in adapted.items()}
        self.needs = Needs(contiguous=False, own_input=False)
        self.open: list[tuple[str, nn.Module]] = [("", net)]
        """The modules whose forward is running, outermost first."""
        self.seen: list[tuple[str, Tensor]] = []
        """The middle task's share of what went into and came out of each module."""

    def run(self, tasks: list[list[Tensor]]) -> _Trial:
        x, *values = map(torch.stack, zip(*tasks, strict=True))
        scope = TaskScope(_TASKS, x.shape[1], dict(zip(self.adapted.values(), values, strict=True)), contiguous=True)
        scope.hidden = {layer: _hidden(layer, scope) for layer in self.net.modules() if isinstance(layer, DCNLayer)}
        with _undone(self.net, x.device):
            scope.generated = {m: _generated(m, x) for m in self.net.modules() if isinstance(m, GeneratedLayer)}
        x = x.flatten(0, 1).clone(memory_format=torch.contiguous_format)
        rows, version = len(x), x._version
        with ExitStack() as stack:
            for name, module in self.net.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, label(name, module))))
                stack.enter_context(module.register_forward_hook(self._leave, prepend=True))
            with _undone(self.net, x.device), torch.enable_grad(), scope, self:
                output = self._call(x)
        if not isinstance(output, Tensor) or output.shape[:1] != (rows,):
            got = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ValueError(
                f"the network must return one tensor with a row for each sample; {rows} samples gave {got}"
            )
        self._record("the network's output", output)
        self.needs = self.needs._replace(own_input=x._version != version)
        return self

    def _call(self, x: Tensor) -> Any:
        try:
            return self.net(x)
        except (TypeError, ValueError) as error:
            raise type(error)(f"in {self.open[-1][0]}: {error}") from error

    def _enter(self, where: str, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        self.open.append((where, module))
        x = arguments[0] if arguments else None
        self._record(f"the input of {where}", x)
        per_task = isinstance(module, DCNLayer | GeneratedLayer) or (isinstance(module, BatchNorm) and module.per_task)
        if not is_task_layer(module) or not (per_task or current_scope().adapts(*module.parameters())):
            return
        if isinstance(x, Tensor) and x.dim() and len(x) % _TASKS:
            raise ValueError(f"its input's first axis, of {len(x)}, is not the samples. {_KEEP_APART}")
        if _in_checkpoint():
            raise ValueError(
                "activation checkpointing would run it again without the tasks' weights. "
                "Turn that off, or put this part in the learner's `embedding`"
            )

    def _leave(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        self._record(f"the output of {self.open.pop()[0]}", output)

    def _record(self, where: str, x: object) -> None:
        if isinstance(x, Tensor) and x.dim() and id(x) not in self.names:
            share = len(x) // _TASKS
            self.seen.append((where, x.detach()[share : 2 * share].clone()))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in ("view", "view_as") and args[0].dim() > 2 and not isinstance(self.open[-1][1], TASK_LAYERS):
            self.needs = self.needs._replace(contiguous=True)
        if name.startswith("new_") or name.endswith("_like"):  # these take only a dtype, a device and a shape
            return result
        read = args[:1] if name == "to" or name.endswith("_as") else (args, kwargs)
        used = [self.names[id(leaf)] for leaf in tree_leaves(read) if id(leaf) in self.names]
        if used and (name in ("item", "tolist") or any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))):
            raise ValueError(f"parameter {used[0]!r} is used directly, so it cannot be adapted. {WAY_OUT}")
        return result


def _in_checkpoint() -> bool:
    """Whether the network has called `torch.utils.checkpoint` on the way here."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    inside = takewhile(lambda frame: frame.f_code is not _Trial._call.__code__, frames)
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame in inside)


def _generated(layer: GeneratedLayer, x: Tensor) -> Weights:
    """The layer's weights for codes that differ where the tasks' inputs `[T, N, ...]` do."""
    levels = x.flatten(1).to(layer.to_weight.weight.dtype).abs().mean(1, keepdim=True)
    return layer.generate((levels / (1 + levels)).expand(-1, layer.code_size))


def _hidden(layer: DCNLayer, scope: TaskScope) -> Tensor:
    """The layer's hidden codes under fixed moments, since those of a batch couple its tasks by design."""
    moments = initial_moments(layer.decoder.width).to(layer.latent)
    return layer.decoder.hidden([scope.value(layer.latent)], moments)[0][0]

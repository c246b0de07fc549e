"""From an ordinary network to one that runs a batch of tasks, each with its own weights."""

from __future__ import annotations

from torch import jit, nn

from dcn_kernels.nn import stock_norms
from dcn_kernels.nn.conv_block import ConvBlock
from dcn_kernels.nn.dcn_layers import DCNLayer
from dcn_kernels.nn.decoder import Decoder
from dcn_kernels.nn.generated import GeneratedLayer
from dcn_kernels.nn.norm import BatchNorm
from dcn_kernels.nn.sequential import FusedSequential
from dcn_kernels.nn.stock_norms import TaskBatchNorm
from dcn_kernels.nn.task_layers import TaskConv1d, TaskConv2d, TaskLinear
from dcn_kernels.nn.twin import behaves_as, label, twin

WAY_OUT = "Freeze it with requires_grad_(False), or put it in the learner's `embedding`"

_TASK_FORMS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: TaskLinear,
    nn.Conv1d: TaskConv1d,
    nn.Conv2d: TaskConv2d,
    nn.GroupNorm: stock_norms.TaskGroupNorm,
    nn.LayerNorm: stock_norms.TaskLayerNorm,
    nn.RMSNorm: stock_norms.TaskRMSNorm,
    nn.InstanceNorm1d: stock_norms.TaskInstanceNorm1d,
    nn.InstanceNorm2d: stock_norms.TaskInstanceNorm2d,
}
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_STOCK = (*_TASK_FORMS, *_BATCH_NORMS)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)

TASK_LAYERS = (*_TASK_FORMS.values(), BatchNorm, ConvBlock, DCNLayer, Decoder, GeneratedLayer)


def task_batched(net: nn.Module) -> nn.Module:
    """A twin of `net`, in training mode, whose layers take their weights from the open `TaskScope`.

    It has the parameters and buffers of `net`, under the same names; `net` is not changed. A layer that has no such
    form and is not frozen raises a `ValueError`. What only running the network can show is left to `probe`.
    """
    if not isinstance(net, nn.Module):
        raise TypeError(f"the network must be a torch.nn.Module, not {type(net).__name__}")
    for name, module in net.named_modules():
        _check(name, module)
    result = twin(net)
    set_apart = {module for module in result.modules() if net.training and not module.training}
    result.train()
    for module in result.modules():
        stock = _stock_class(module)
        if stock in _BATCH_NORMS:
            TaskBatchNorm.adopt(module, held=module in set_apart or not module.training)
        elif stock is not None:
            module.__class__ = _TASK_FORMS[stock]
    for module in result.modules():
        if _only_a_sequence(module) and any(isinstance(layer, TaskBatchNorm) for layer in module.children()):
            module.__class__ = FusedSequential
    return result


def is_task_layer(module: nn.Module) -> bool:
    """Whether `module` reads the scope: the layers of this package, and any whose class sets `task_aware`."""
    return isinstance(module, TASK_LAYERS) or getattr(module, "task_aware", False)


def _stock_class(module: nn.Module) -> type[nn.Module] | None:
    """The layer of torch's that `module` is, if there is a task form of it."""
    return next((stock for stock in _STOCK if behaves_as(module, stock)), None)


def _only_a_sequence(module: nn.Module) -> bool:
    """Whether `module` is an `nn.Sequential`, or of a subclass that does no more than fill one."""
    subclasses = [kind for kind in type(module).__mro__ if kind not in nn.Sequential.__mro__]
    members = {name for kind in subclasses for name, member in vars(kind).items() if hasattr(member, "__get__")}
    constants = any(not name.startswith("__") for kind in subclasses for name in vars(kind))
    return behaves_as(module, nn.Sequential) and members <= {"__init__"} and not constants


def _check(name: str, module: nn.Module) -> None:
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():  # type: ignore[misc]
        raise ValueError(f"{label(name, module)} has no weights yet; run the network once on a sample first")
    if isinstance(module, jit.ScriptModule):
        raise ValueError(
            f"{label(name, module)} is TorchScript; use its source, or put it in the learner's `embedding`"
        )
    if "_orig_mod" in module._modules:
        raise ValueError(f"{label(name, module)} is compiled, so it has no second derivative; use the original module")
    if reason := _obstacle(module):
        raise ValueError(f"{label(name, module)} cannot be adapted: {reason}. {WAY_OUT}")


def _obstacle(module: nn.Module) -> str | None:
    """Why the trainable parameters of `module` cannot take a value per task, if that shows without running it."""
    trainable = {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    if not trainable or isinstance(module, _CONTAINERS) or is_task_layer(module):
        return None
    if isinstance(module, _STOCK):
        if _stock_class(module) and trainable <= {"weight", "bias"}:
            return None
        if nn.utils.parametrize.is_parametrized(module) or "weight" not in module._parameters:
            return "its weights are computed by a parametrisation or a hook"
        return "it has a forward or parameters of its own"
    # torch's composite layers, such as attention, read their children's weights directly on some paths.
    from_torch = str(type(module).forward.__module__).startswith("torch.nn.") and type(module) is not nn.Module
    return "it has trainable parameters and no per-task form" if from_torch or not module._modules else None

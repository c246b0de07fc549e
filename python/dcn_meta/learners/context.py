"""From a support set to the codes of generated layers: what LGM-Net and LEO share."""

from __future__ import annotations

from torch import Tensor, nn

from dcn_kernels.nn import GeneratedLayer, TaskScope
from dcn_meta.learners.passes import may_call_view


def generated_layers(net: nn.Module) -> dict[str, GeneratedLayer]:
    """The network's generated layers by name. Raises if it has none."""
    layers = {name: module for name, module in net.named_modules() if isinstance(module, GeneratedLayer)}
    if not layers:
        raise ValueError("the network has no GeneratedLinear or GeneratedConv2d layer")
    return layers


def encode(encoder: nn.Module, support: Tensor, code_size: int) -> tuple[Tensor, Tensor]:
    """The two halves `[T, code_size]` of the encoder's output, averaged over each task's samples."""
    with TaskScope(len(support), support.shape[1], contiguous=may_call_view(encoder)) as scope:
        rows = encoder(scope.returned(support.flatten(0, 1)))
    if rows.shape[1:] != (2 * code_size,):
        raise ValueError(
            f"an encoder must return [samples, {2 * code_size}] for codes of {code_size} values, got {list(rows.shape)}"
        )
    mean, spread = scope.split(rows).mean(1).chunk(2, 1)
    return mean, spread

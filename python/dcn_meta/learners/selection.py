"""Which of a network's tensors an inner loop adapts."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from torch import Tensor, jit, nn


class Selection:
    """Names or shell patterns of parameters, or of the modules that hold them. None selects every trainable one.

    A pattern passes over frozen parameters. A tensor's exact name selects it even if it is frozen, or a buffer.
    """

    def __init__(self, net: nn.Module, patterns: str | Iterable[str] | None) -> None:
        if not isinstance(net, nn.Module):
            raise TypeError(f"the network must be a torch.nn.Module, not {type(net).__name__}")
        for name, module in net.named_modules():
            where = f"layer {name!r}" if name else "the network"
            if isinstance(module, jit.ScriptModule):
                raise ValueError(f"{where} is TorchScript; use its source, or put it in the learner's `embedding`")
            if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
                raise ValueError(f"{where} has no weights yet; run the network once on a sample first")
        self.patterns = None if patterns is None else [patterns] if isinstance(patterns, str) else list(patterns)
        for pattern in self.patterns or ():
            if not isinstance(pattern, str):
                raise TypeError(f"adapted must be names or patterns, such as 'head.*', not {type(pattern).__name__}")
        self._frozen = [each for each in net.parameters() if not each.requires_grad]

    def find(self, net: nn.Module, excluded: Collection[Tensor] = (), extra: Collection[str] = ()) -> dict[str, Tensor]:
        """The selected tensors that `net` has now, each under its first name. Patterns may also match `extra` names.

        By default, a parameter that was frozen when the selection was made stays out, and so is only meta-trained.
        """
        if self.patterns is None:
            passed = {*excluded, *self._frozen}
            return {name: each for name, each in net.named_parameters() if each.requires_grad and each not in passed}
        named = [*net.named_parameters(remove_duplicate=False), *net.named_buffers(remove_duplicate=False)]
        candidates = {name: x for name, x in named if x not in excluded and x.is_floating_point()}
        trainable = [name for name, x in candidates.items() if x.requires_grad]
        chosen: set[Tensor] = set()
        for pattern in self.patterns:
            names = [pattern] if pattern in candidates else [name for name in trainable if matches(name, pattern)]
            if not names and not any(matches(name, pattern) for name in extra):
                some = ", ".join([*extra, *trainable][:12])
                raise ValueError(
                    f"adapted has {pattern!r}, which matches no tensor that can be adapted, such as {some}"
                )
            chosen.update(candidates[name] for name in names)
        first = {x: name for name, x in reversed(named)}
        return {name: x for name, x in named if x in chosen and first[x] == name}

    def includes(self, name: str) -> bool:
        return self.patterns is None or any(matches(name, pattern) for pattern in self.patterns)


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

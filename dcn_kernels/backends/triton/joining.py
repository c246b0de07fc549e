"""Several passes in one launch.

A chain is passes that each program makes one after another. A launch is chains side by side, each with its own range of
programs. Its kernel is a few lines that call the passes' kernels, such as:

    program = tl.program_id(0)
    if program < end0:
        _spread(program, x_0, ...)
        tl.debug_barrier()
        _finish(program, x_1, ...)
    else:
        _add_parts(program - end0, parts_2, ...)
"""

import functools
import itertools
import linecache
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from dcn_kernels.backends.triton.passes import OPTIONS, Kernel, Pass

Chain = list[Pass]


def launch(chains: Sequence[Chain]) -> None:
    passes = list(itertools.chain(*chains))
    *ends, programs = itertools.accumulate(chain[0].programs for chain in chains)
    kernel = _joined(tuple(tuple(each.kernel for each in chain) for chain in chains))
    values = (value for each in passes for value in each.values())
    with torch.cuda.device_of(passes[0].first):  # Triton launches on the current device, wherever the tensors are
        kernel[(programs,)](*ends, *values, **_options(passes))


def _options(passes: list[Pass]) -> dict[str, Any]:
    asked = {name: [each.options[name] for each in passes if name in each.options] for name in OPTIONS}
    return {name: OPTIONS[name](values) for name, values in asked.items() if values}


@functools.cache
def _joined(chains: tuple[tuple[Kernel, ...], ...]) -> Any:
    ends = [f"end{index}" for index in range(len(chains) - 1)]
    parameters, varying, body = list(ends), list(ends), ["program = tl.program_id(0)"]
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    numbers = itertools.count()
    for index, chain in enumerate(chains):
        if ends:
            body.append("else:" if index == len(ends) else f"{'elif' if index else 'if'} program < {ends[index]}:")
        indent, program = "    " if ends else "", f"program - {ends[index - 1]}" if index else "program"
        for position, (kernel, number) in enumerate(zip(chain, numbers, strict=False)):
            names = {name: f"{name}_{number}" for name in kernel.parameters}
            parameters += [own + ": tl.constexpr" * (name in kernel.constants) for name, own in names.items()]
            varying += [names[name] for name in kernel.varying]
            namespace[f"{kernel.name}_{number}"] = kernel.function
            body += [f"{indent}tl.debug_barrier()"] if position else []
            body.append(f"{indent}{kernel.name}_{number}({program}, {', '.join(names.values())})")
    name = "".join(dict.fromkeys(kernel.name for chain in chains for kernel in chain))[:96]  # for profiles
    source = "".join([f"def {name}({', '.join(parameters)}):\n", *(f"    {line}\n" for line in body)])
    file = f"<launch {_joined.cache_info().misses}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # where Triton finds the source
    exec(compile(source, file, "exec"), namespace)
    return triton.jit(namespace[name], do_not_specialize=varying)

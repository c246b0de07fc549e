# mypy: allow-untyped-defs, allow-incomplete-defs
"""`task_norm` with each tile as a group of one channel, then a linear resize along each axis that changes."""

from collections.abc import Iterator

import triton.language as tl
from torch import Tensor

from dcn_kernels.backends.call import NO_ACTIVATION, NO_POOL, Call
from dcn_kernels.backends.triton import task_norm
from dcn_kernels.backends.triton.blocks import load, peel, span, store, wide
from dcn_kernels.backends.triton.grids import blocks, workspace
from dcn_kernels.backends.triton.parts import Parts
from dcn_kernels.backends.triton.passes import Pass, kernel
from dcn_kernels.backends.triton.tiles import fit


@kernel(["target"], varying=["steps", "lines", "sources", "targets", "inner", "source_gap", "target_gap", "reach"])
def _resample(
    program, source, target, steps, lines, sources, targets, inner, source_gap, target_gap, reach, BLOCK: tl.constexpr
):
    """`[T, lines, sources, inner] -> [T, lines, targets, inner]`, weighing by a triangle of half-width `reach`.

    Both kinds of point lie on one line at whole-number gaps, so the weights are exact, and the transpose is the same
    gather with the gaps swapped.
    """
    task, block = peel(program, steps)
    element = span(block, BLOCK)
    rest, column = peel(element, inner)
    line, index = peel(rest, targets)
    centre = wide(index) * target_gap
    first = tl.where(centre >= reach, (centre - reach) // tl.maximum(source_gap, 1) + 1, 0)
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in range(tl.where(source_gap == 0, sources, tl.cdiv(2 * reach, tl.maximum(source_gap, 1)))):
        point = first + tap
        weight = reach - tl.abs(centre - point * source_gap)
        mask = (line < lines) & (point < sources) & (weight > 0)
        total += weight.to(tl.float32) * load(source, task, (wide(line) * sources + point) * inner + column, mask)
    store(target, task, element, line < lines, total / reach)


def _resize(source: Tensor, target: Tensor, transposed: bool) -> Iterator[Pass]:
    """Resize `[T, P, rows, columns]` to the shape of `target`, or apply the transpose of the opposite resize."""
    tile = fit("tile_norm")
    for axis in [axis for axis in (2, 3) if source.shape[axis] != target.shape[axis]]:
        shape = (*source.shape[:axis], target.shape[axis], *source.shape[axis + 1 :])
        result = target if shape == target.shape else workspace(source, *shape)
        sources, targets = source.shape[axis], shape[axis]
        before, after = (targets, sources) if transposed else (sources, targets)
        before_gap, after_gap = max(after - 1, 1), before - 1
        source_gap, target_gap = (after_gap, before_gap) if transposed else (before_gap, after_gap)
        steps = blocks(result.shape[1:].numel(), tile["BLOCK"])
        yield _resample(
            len(source) * steps, source=source, target=result, steps=steps,
            lines=source.shape[1:axis].numel(), sources=sources, targets=targets,
            inner=source.shape[axis + 1 :].numel(), source_gap=source_gap, target_gap=target_gap, reach=before_gap,
            **tile,
        )  # fmt: skip
        source = result


def passes(call: Call) -> Iterator[Pass]:
    tiles, rows, columns = call.inputs[0], call.options["rows"], call.options["columns"]
    assert tiles is not None
    tasks, positions = tiles.shape[:2]
    output, grad = call.output, call.grad
    if tiles.shape[2:] != (rows, columns):
        output, grad = (None if each is None else workspace(tiles, *tiles.shape) for each in (output, grad))
        if call.grad is not None and grad is not None and any(each is not None for each in call.input_grads):
            yield from _resize(call.grad, grad, transposed=True)

    def per_task(tensors: list[Tensor | None]) -> list[Tensor | None]:
        return [each if each is None or each.dim() > 1 else each.expand(tasks, positions) for each in tensors]

    d_tiles, d_gain, d_shift = call.input_grads or (None,) * 3
    of_gain, of_shift = Parts(d_gain, tasks, shared=True), Parts(d_shift, tasks, shared=True)
    inputs, tangents = per_task([tiles[..., None], *call.inputs[1:]]), per_task(list(call.tangents))
    options = {
        "samples": 1,
        "eps": call.options["eps"],
        "activation": NO_ACTIVATION,
        "pool": NO_POOL,
        "negative_slope": 0,
        "group": 1,
    }
    grads = (d_tiles, of_gain.rows, of_shift.rows)
    norm = Call(call.op, call.order, options, inputs, None, output, grad, grads, tangents)
    yield from (*task_norm.passes(norm, positions), *of_gain.add(), *of_shift.add())
    if output is not None and call.output is not None and output is not call.output:
        yield from _resize(output, call.output, transposed=False)

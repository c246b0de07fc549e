"""Finds in the interpreter the faults that only a GPU would suffer from, since the interpreter runs one step at a time.

Every access must lie in a tensor that the launch was given. An element is written at most once in a launch, and is then
read only by the program that wrote it, after a barrier.
"""

import numpy as np
import torch


def _addresses(argument):
    if isinstance(argument, tuple):
        return [each for item in argument for each in _addresses(item)]
    if not isinstance(argument, torch.Tensor):
        return []
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(argument.shape, argument.stride(), strict=True):
        offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
    return [argument.data_ptr() + offsets * argument.element_size()]


class _Log:
    def __init__(self):
        self.program, self.barriers, self.reads, self.writes = 0, 0, [], []

    def note(self, accesses, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)].astype(np.int64)
        accesses.append((addresses, self.program, self.barriers))

    def check(self, arguments):
        (read, reader, read_at), (written, writer, written_at) = map(self._columns, (self.reads, self.writes))
        given = np.concatenate(_addresses(arguments))
        assert np.isin(read, given).all(), "a read is out of bounds"
        assert np.isin(written, given).all(), "a write is out of bounds"
        assert len(np.unique(written)) == len(written), "an element is written twice"
        again, order = np.isin(read, written), written.argsort()
        write = order[np.searchsorted(written[order], read[again])]
        assert (reader[again] == writer[write]).all(), "one program reads what another writes"
        assert (read_at[again] > written_at[write]).all(), "no barrier lies between a write and a read"

    @staticmethod
    def _columns(accesses):
        addresses, *rest = zip((np.zeros(0, np.int64), 0, 0), *accesses, strict=True)
        return np.concatenate(addresses), *(np.repeat(each, [len(a) for a in addresses]) for each in rest)


def watch_interpreter():
    """Check every launch that this process interprets from now on."""
    from triton.runtime import interpreter

    builder, function, logs = interpreter.InterpreterBuilder, interpreter.InterpretedFunction, []

    def before(name, observe):
        method = getattr(builder, name)
        setattr(builder, name, lambda self, *a, **k: (observe(logs[-1], *a), method(self, *a, **k))[1])

    before("create_masked_load", lambda log, pointers, mask, *_: log.note(log.reads, pointers, mask))
    before("create_masked_store", lambda log, pointers, _, mask, *__: log.note(log.writes, pointers, mask))
    before("create_barrier", lambda log: setattr(log, "barriers", log.barriers + 1))
    before("set_grid_idx", lambda log, *_: setattr(log, "program", log.program + 1))
    run, call = function.run, function.__call__

    def checked_run(self, *arguments, **keywords):
        logs[:] = [_Log()]
        with np.errstate(all="ignore"):  # masked lanes may overflow
            run(self, *arguments, **keywords)
        logs.pop().check(arguments)

    def quick_call(self, *arguments, **keywords):
        """Most of the interpreter's time goes on patching the language for each call; once a launch is enough."""
        seen = vars(logs[-1]).setdefault("modules", set())
        if self.fn.__module__ in seen:
            return self.rewrite()(*arguments, **keywords)
        seen.add(self.fn.__module__)
        return call(self, *arguments, **keywords)

    function.run, function.__call__ = checked_run, quick_call

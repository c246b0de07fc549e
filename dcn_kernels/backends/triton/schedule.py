"""Passes that wait to be launched, each in the earliest launch that can take it.

A pass goes beside those that it does not depend on. It goes after one that it does depend on, in the same programs, if
all that they share is local to those programs. Otherwise it needs a later launch.
"""

from collections.abc import Callable, Iterator

from torch import Tensor

from dcn_kernels.backends.triton.grids import full_gpu
from dcn_kernels.backends.triton.joining import Chain, launch
from dcn_kernels.backends.triton.passes import MAX_PROGRAMS, Epilogue, Pass, fills_memory
from dcn_kernels.backends.triton.tiles import PASSES_PER_LAUNCH
from dcn_kernels.internals import address

Launch = list[Chain]

_MOST_WAITING = 8  # launches; they keep their tensors alive


class Schedule:
    def __init__(self) -> None:
        self._launches: list[Launch] = []
        self.is_launching = False

    def add(self, new: Pass) -> None:
        last = self._last_with(lambda old: bool(_hazards(old, new)))
        if last >= 0 and _has_room(chains := self._launches[last]):
            chain, *others = (chain for chain in chains if any(_hazards(old, new) for old in chain))
            if not others and all(_can_follow(old, new) for old in chain):
                return chain.append(new)
        for chains in self._launches[last + 1 :]:
            if _has_room(chains) and _gains_beside(chains, new):
                return chains.append([new])
        self._launches.append([[new]])
        return self._run(len(self._launches) - _MOST_WAITING)

    def extend(self, x: Tensor, epilogue: Epilogue) -> bool:
        """Gives `epilogue` to the pass that writes `x`, if one is waiting and the other operand is ready by then."""
        writers = list(self._writers(x))
        if len(writers) != 1:
            return False
        index, chain, writer = writers[0]
        if not writer.can_extend(x):
            return False
        if (other := epilogue.other) is not None:
            earlier = chain[: chain.index(writer)] if writer.uses[address(x)].is_local and fills_memory(other) else []
            for when, _, source in self._writers(other):
                if when >= index and not (source in earlier and source.uses[address(other)].is_local):
                    return False
        writer.extend(x, epilogue)
        return True

    def make_ready(self, tensors: list[Tensor], to_write: bool) -> None:
        """Launches what must run before other code reads these tensors, or writes to them."""
        keys = set(map(address, tensors))
        self._run(1 + self._last_with(lambda old: any(to_write or old.uses[k].writes for k in keys & old.uses.keys())))

    def finish(self) -> None:
        self._run(len(self._launches))

    def _run(self, count: int) -> None:
        self.is_launching = True
        try:
            for _ in range(count):
                launch(self._launches.pop(0))
        finally:
            self.is_launching = False

    def _passes(self) -> Iterator[tuple[int, Chain, Pass]]:
        return ((i, chain, each) for i, chains in enumerate(self._launches) for chain in chains for each in chain)

    def _last_with(self, matters: Callable[[Pass], bool]) -> int:
        return max((index for index, _, each in self._passes() if matters(each)), default=-1)

    def _writers(self, x: Tensor) -> Iterator[tuple[int, Chain, Pass]]:
        key = address(x)
        return (place for place in self._passes() if key in place[2].uses and place[2].uses[key].writes)


def _hazards(old: Pass, new: Pass) -> list[int]:
    """The allocations that both use, and that either writes."""
    return [key for key in old.uses.keys() & new.uses.keys() if old.uses[key].writes or new.uses[key].writes]


def _can_follow(old: Pass, new: Pass) -> bool:
    is_local = (old.uses[key].is_local and new.uses[key].is_local for key in _hazards(old, new))
    return old.programs == new.programs and all(is_local)


def _has_room(chains: Launch) -> bool:
    return sum(map(len, chains)) < PASSES_PER_LAUNCH


def _gains_beside(chains: Launch, new: Pass) -> bool:
    """Passes that each fill the GPU run better apart, with their own numbers of warps and registers."""
    programs = sum(chain[0].programs for chain in chains)
    return min(programs, new.programs) <= full_gpu(new.first.device) and programs + new.programs <= MAX_PROGRAMS

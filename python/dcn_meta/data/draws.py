"""Random numbers that are a pure function of (seed, split, episode), computed with integer tensor operations.

The generator is SplitMix64 read at an arbitrary position. It has no state, so it gives the same bits on every device,
in any batch and after any restart.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor

_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def stable_hash(*parts: object) -> int:
    """A signed 64-bit hash of strings and integers that is the same in every process and release."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


def mix(x: Tensor) -> Tensor:
    """SplitMix64's output function, in place. Products wrap; the mask makes the shift a logical one."""
    for shift, factor in _ROUNDS:
        x ^= (x >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        if factor != 1:
            x *= factor
    return x


@dataclass(frozen=True)
class Draws:
    """Random numbers for T episodes. Each `name` is an independent stream; every result is `[T, *shape]`."""

    keys: Tensor

    @classmethod
    def of(cls, seed: int, split: str, index: Tensor) -> Draws:
        return cls(mix(index * _GAMMA + stable_hash(seed, split)))

    def bits(self, name: str, *shape: int) -> Tensor:
        """Integers in [0, 2**63)."""
        counter = torch.arange(math.prod(shape), device=self.keys.device) * _GAMMA
        words = mix((self.keys ^ stable_hash(name))[:, None] + counter)
        return words.bitwise_and_(2**63 - 1).view(len(self.keys), *shape)

    def integers(self, name: str, high: int | Tensor, *shape: int) -> Tensor:
        """Integers in [0, high)."""
        return self.bits(name, *shape) % high

    def uniform(self, name: str, low: float, high: float, *shape: int) -> Tensor:
        return (self.bits(name, *shape) >> 39).float() * ((high - low) / 2**24) + low

    def normal(self, name: str, *shape: int) -> Tensor:
        radius, angle = self.uniform(name, 0, 1, 2, *shape).unbind(1)
        return (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * angle).cos()

    def permutation(self, name: str, *shape: int) -> Tensor:
        """Permutations along the last axis."""
        return self.bits(name, *shape).argsort(dim=-1, stable=True)

    def distinct(self, name: str, high: int | Tensor, *shape: int) -> Tensor:
        """Integers in [0, high) that differ along the last axis, in random order. The cost is independent of `high`.

        These are the first k steps of a Fisher-Yates shuffle, taken at once. Step j swaps places j and `target[j]`, and
        so yields `target[j]` itself unless an earlier step left another value there.
        """
        k = shape[-1]
        step = torch.arange(k, device=self.keys.device)
        target = self.integers(name, high - step, *shape) + step
        # What step j moves out of place j: follow the chain of steps that wrote to that place back to its start.
        moved = torch.arange(k + 1, device=step.device).expand(*target.shape[:-1], -1)
        moved = moved.scatter_reduce(-1, target.clamp(max=k), step.expand_as(target), "amax", include_self=False)
        for _ in range((k - 1).bit_length()):
            moved = moved.gather(-1, moved)
        places, steps = target.sort(dim=-1, stable=True)
        later = places[..., 1:]
        values = torch.where(later == places[..., :-1], moved.gather(-1, steps[..., :-1]), later)
        return target.scatter(-1, steps[..., 1:], values)

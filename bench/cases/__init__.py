"""Everything that the benchmark measures."""

from __future__ import annotations

from bench.case import Case
from bench.cases import layers, ops, peak, steps


def all_cases(device_type: str) -> list[Case]:
    return [case for part in (peak, steps, ops, layers) for case in part.cases(device_type)]

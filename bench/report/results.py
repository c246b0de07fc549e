"""The results file: the machine, and a record of each measurement."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from bench.case import Case
from dcn_kernels.backends import cpu

FORMAT = 1
_MAY_FAULT = 0.1  # seconds; some rounds of so large a reference still grow the heap, so its best round counts


def record_id(kind: str, case: Case, side: str) -> str:
    return f"{kind}-{case.id}-{side}"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"^model name\s*: (.*)", info.read_text(), re.MULTILINE) if info.exists() else []
    return names[0] if names else platform.processor() or platform.machine()


def describe_machine(device: torch.device) -> dict[str, Any]:
    """All that must be equal for two runs' figures to stand in one table."""
    versions = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("higher", "triton") if device.type == "cuda" else ("higher",):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    machine = {"device": device.type, "processor": _processor(), "threads": torch.get_num_threads()}
    if device.type == "cuda":
        machine["gpu"], versions["CUDA"] = torch.cuda.get_device_name(device), str(torch.version.cuda)
    else:
        machine["instruction_set"] = cpu.native.instruction_set().upper()
        machine["torch_instruction_set"] = torch.backends.cpu.get_cpu_capability()
    return {**machine, "system": platform.system(), "versions": versions}


@dataclass
class Results:
    path: Path
    machine: dict[str, Any]
    records: dict[str, dict[str, Any]] = field(default_factory=dict)

    @staticmethod
    def read(path: Path) -> Results:
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] == FORMAT:
                return Results(path, saved["machine"], saved["records"])
        except (ValueError, KeyError, TypeError):
            pass
        raise ValueError(f"{path} is not a results file of format {FORMAT}")

    @staticmethod
    def resume(path: Path, machine: dict[str, Any]) -> Results:
        """The results so far, which new ones replace one by one."""
        path.parent.mkdir(parents=True, exist_ok=True)
        results = Results.read(path) if path.exists() else Results(path, machine)
        for name, value in machine.items():
            if (saved := results.machine.get(name)) != value:
                raise ValueError(
                    f"{path} was measured with {name} {saved}, not {value}; delete it or give another --out"
                )
        return results

    def add(self, name: str, record: dict[str, Any]) -> None:
        """Saves at once, so that a run that is cut short loses nothing."""
        self.records[name] = record
        draft = self.path.with_suffix(".part")
        draft.write_text(json.dumps({"format": FORMAT, "machine": self.machine, "records": self.records}, indent=1))
        draft.replace(self.path)

    def seconds(self, case: Case, side: str, statistic: str = "seconds") -> float | None:
        record = self.records.get(record_id("time", case, side), {})
        faults = side == "reference" and record.get("best", 0) > _MAY_FAULT
        return record.get("best" if faults else statistic)

    def bytes(self, case: Case, side: str) -> int | None:
        return self.records.get(record_id("memory", case, side), {}).get("bytes")

    def speedup(self, case: Case, baseline: str = "reference", side: str = "fused") -> float | None:
        return ratio(self.seconds(case, baseline), self.seconds(case, side))

    def hardware(self) -> str:
        machine = self.machine
        threads = f"{machine['threads']} thread{'s' * (machine['threads'] > 1)}"
        return machine.get("gpu") or f"{machine['processor']}, {threads}"


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None

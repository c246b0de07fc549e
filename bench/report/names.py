"""What the report calls things."""

from __future__ import annotations

from bench.case import Case
from bench.cases.workloads import WORKLOADS

METHODS = {"dcn": "DCN", "maml": "MAML", "leo": "LEO", "lgm": "LGM-Net", "proto": "ProtoNet", "matching": "MatchingNet"}
BASELINES = {
    "reference": "reference, eager",
    "captured": "reference, captured",
    "compiled": "reference, compiled",
    "higher": "higher",
    "func": "torch.func",
}
ORDERS = {"forward": "forward", "backward": "+ backward", "double": "+ double backward"}


def title(case: Case) -> str:
    if case.part in ("train", "eval"):
        return f"{METHODS[case.name]}, {WORKLOADS[case.size].title}"
    return f"`{case.name}`, {case.size}"

"""The learners and episodes that steps are timed on. They are fixed here, so a change of recipe changes no figure."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dcn_meta.learners import Learner
from dcn_meta.models import LearnerSpec, build_learner


@dataclass(frozen=True)
class Workload:
    title: str
    tasks: int
    ways: int
    """0 is the sinusoid."""
    shots: int
    side: int = 28
    transductive: bool = True
    copies: int = 1
    """How often the tasks are repeated. Copies add work, and leave the meta-gradient as it is."""

    def spec(self, method: str) -> LearnerSpec:
        """The DCN paper's inner loop."""
        if not self.ways:
            return LearnerSpec(method, "sinusoid", (1,), 1, inner_steps=2, eval_steps=10, inner_lr=0.01)  # type: ignore[arg-type]
        spec = LearnerSpec(method, "conv4", (1, self.side, self.side), self.ways, transductive=self.transductive)  # type: ignore[arg-type]
        return replace(spec, rates="learned", inner_decay=0.4) if method in ("dcn", "leo") else spec

    def learner(self, method: str, device: torch.device) -> Learner:
        torch.manual_seed(0)
        return build_learner(self.spec(method)).to(device)

    def batch(self, device: torch.device) -> tuple[Tensor, ...]:
        """Support inputs and targets, then as many queries. Images are noise."""
        torch.manual_seed(3)
        if self.ways:
            y = torch.arange(self.ways).repeat_interleave(self.shots).repeat(2, self.tasks, 1)
            x = torch.rand(*y.shape, 1, self.side, self.side)
        else:
            amplitude, phase = 0.1 + 4.9 * torch.rand(self.tasks, 1, 1), math.pi * torch.rand(self.tasks, 1, 1)
            x = 10 * torch.rand(2, self.tasks, self.shots, 1) - 5
            y = amplitude * torch.sin(x - phase)
        return tuple(torch.cat([part] * self.copies).to(device) for part in (x[0], y[0], x[1], y[1]))


WORKLOADS = {
    "small": Workload("2-way 1-shot, 2 tasks", 2, 2, 1),
    "sinusoid": Workload("sinusoid", 25, 0, 5),
    "5w1s": Workload("5-way 1-shot", 32, 5, 1),
    "5w1s_alone": Workload("5-way 1-shot, not transductive", 32, 5, 1, transductive=False),
    "20w1s": Workload("20-way 1-shot", 16, 20, 1),
    "5w5s": Workload("5-way 5-shot", 32, 5, 5),
    "sinusoid_tenfold_tasks": Workload("sinusoid, 10x tasks", 250, 0, 5),
    "sinusoid_tenfold_shots": Workload("sinusoid, 10x shots", 25, 0, 50),
    "5w1s_tenfold_tasks": Workload("5-way 1-shot, 10x tasks", 32, 5, 1, copies=10),
    "5w1s_tenfold_shots": Workload("5-way 1-shot, 10x shots", 4, 5, 10, copies=8),
    "5w1s_tenfold_pixels": Workload("5-way 1-shot, 10x pixels", 4, 5, 1, side=88, copies=8),
}

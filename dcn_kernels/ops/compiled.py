"""Any `Op` under `torch.compile`, to first order."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dcn_kernels.backends.call import Options
from dcn_kernels.ops.op import Op


def run(op: Op, backend: str, options: Options, inputs: list[Any]) -> tuple[Tensor, Any]:
    raise NotImplementedError("the fused ops do not run under torch.compile")

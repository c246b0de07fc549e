"""`dcn info`."""

from __future__ import annotations

import json
import platform
from importlib import metadata

from dcn_meta.cli.options import Json
from dcn_meta.cli.terminal import say

_EXTRAS = {"plot": ("matplotlib",), "vision": ("torchvision", "timm"), "tensorboard": ("tensorboard",)}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def info(as_json: Json = False) -> None:
    """Show versions, and what each backend runs on or why it is missing."""
    import torch

    import dcn_kernels as dk
    from dcn_kernels.ops import verdicts

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts = {
        "dcn-kernels": _version("dcn-kernels"),
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
        "triton": _version("triton"),
        "threads": str(torch.get_num_threads()),
        "gpus": ", ".join(gpus) or "none",
        **{f"backend {name}": state for name, state in dk.backend_info().items()},
        **{f"extra {extra}": ", ".join(f"{p} {_version(p)}" for p in packages) for extra, packages in _EXTRAS.items()},
    }
    if dk.backend_info()["triton"].startswith("available"):
        found = verdicts.remembered(torch.device("cuda" if gpus else "cpu"))
        facts |= {f"kernels of {name}": verdict for name, verdict in found.items()}
    if as_json:
        say(json.dumps(facts))
        return
    for name, fact in facts.items():
        say(f"{name:<{max(map(len, facts))}}  {fact}")

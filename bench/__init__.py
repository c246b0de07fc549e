"""The benchmark. Run `python -m bench` in a checkout; docs/benchmarks.md has the method and the results."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if importlib.util.find_spec("dcn_meta") is None:  # a checkout that is not installed
    sys.path.append(str(ROOT / "python"))

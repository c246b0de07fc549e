"""The verdict of `make gpu-check`, with a stand-in for Python."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "gpu_check.sh"
PYTHON = """#!/bin/sh
case "$*" in
    *"$PART"*) echo "$SAYS"; exit "$STATUS" ;;
    *--collect-only*) for file; do case $file in tests/*) echo "$file::test" ;; esac; done ;;
esac
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="as Triton, it is for Linux")


@pytest.mark.parametrize(
    ("part", "says", "status", "steps", "verdict"),
    [
        ("nothing", "", 0, "tests training benchmark rivals", "PASSED; not run: sanitizer."),
        ("dcn_meta.training", "No module named 'pydantic'", 1, "", "FAILED: machine; not run: tests training"),
        ("test_on_device.py::", "", 1, "training rivals", "FAILED: training-0;"),
        ("--collect-only", "", 2, "training", "FAILED: training-collected;"),
        ("bench.rivals", "", 124, "benchmark rivals", "FAILED: rivals;"),
        ("bench --device", "KernelWarning: attention runs in plain PyTorch", 0, "benchmark", "FAILED: benchmark;"),
    ],
)
def test_the_verdict_says_what_failed_and_what_did_not_run(tmp_path, part, says, status, steps, verdict):
    (python := tmp_path / "python").write_text(PYTHON)
    python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(python), "PART": part, "SAYS": says, "STATUS": str(status)}
    result = subprocess.run(["bash", SCRIPT, tmp_path, *steps.split()], env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines()[-1].startswith(verdict)
    assert (tmp_path / "summary.txt").read_text() == result.stdout
    assert result.returncode == verdict.startswith("FAILED")

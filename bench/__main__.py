"""Check and time every op, layer and learner against its baselines, and write the report."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from pathlib import Path

import torch

from bench import ROOT, memory
from bench.case import Case, fused_backend
from bench.cases import all_cases
from bench.report import write_docs, write_report
from bench.report.results import Results, describe_machine


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", metavar="D", help="cpu, cuda or cuda:N")
    add("--quick", action="store_true", help="only the main cases: about a minute")
    add("--compile", action="store_true", help="also time the compiled reference, which takes minutes to build")
    add("--out", type=Path, metavar="DIR", help="for results.json, report.md and speed.png (results/bench-DEVICE)")
    add("-k", default="", metavar="EXPR", help="only what this pytest expression selects; other results are kept")
    add("--docs", action="store_true", help="also rewrite the tables and the chart of docs/benchmark-results.md")
    add("--report-only", action="store_true", help="measure nothing; report the results that DIR holds")
    return parser.parse_args(argv)


def _device(name: str) -> torch.device:
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise ValueError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    if (index := int(number or 0)) >= torch.cuda.device_count():
        raise ValueError(f"there is no device cuda:{index}: torch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _prepare(arguments: argparse.Namespace, path: Path) -> tuple[torch.device, Results]:
    device = _device(arguments.device)
    if importlib.util.find_spec("pytest") is None:
        raise ValueError("it needs pytest: pip install -e '.[bench]'")
    try:
        with fused_backend(device):
            pass
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    return device, Results.resume(path, describe_machine(device))


def _measure(cases: list[Case], device: torch.device, arguments: argparse.Namespace, results: Results) -> int:
    from bench.session import Session

    memory.keep_heap()
    if device.type == "cpu":
        memory.limit_heap()
    options = ["-c", os.devnull, "--rootdir", str(ROOT), "--import-mode=importlib", "-p", "no:cacheprovider"]
    options += ["-qs", "--no-summary", "--tb=short", "-k", arguments.k]
    session = Session([case for case in cases if case.quick or not arguments.quick], device, arguments.compile, results)
    return session.run([str(ROOT / "bench" / "suite.py"), *options])


def main(argv: list[str] | None = None) -> int:
    arguments = _arguments(argv)
    folder = arguments.out or ROOT / "results" / f"bench-{arguments.device.partition(':')[0]}"
    try:
        if arguments.report_only:
            device, results = None, Results.read(folder / "results.json")
        else:
            device, results = _prepare(arguments, folder / "results.json")
    except (ValueError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    cases = all_cases(results.machine["device"])
    status = 0 if device is None else _measure(cases, device, arguments, results)
    if results.records:
        write_report(results, cases, folder)
        if arguments.docs:
            write_docs(results, cases, ROOT / "docs")
    return status


if __name__ == "__main__":
    sys.exit(main())

"""From results to tables and a chart."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from bench.case import Case
from bench.report.results import Results
from bench.report.tables import markdown


def _with_chart(results: Results, cases: list[Case], folder: Path, name: str) -> str:
    """The tables, and a link to the chart that this draws in `folder`."""
    if importlib.util.find_spec("matplotlib") is None:
        print("no chart: matplotlib is not installed")
        return markdown(results, cases, None)
    from bench.report.chart import draw

    return markdown(results, cases, name if draw(results, cases, folder / name) else None)


def write_report(results: Results, cases: list[Case], folder: Path) -> None:
    path = folder / "report.md"
    path.write_text(f"# Benchmark\n\n{_with_chart(results, cases, folder, 'speed.png')}", encoding="utf-8")
    print(f"wrote {path}")


def write_docs(results: Results, cases: list[Case], docs: Path) -> None:
    """Replace what stands between this kind of device's markers in benchmark-results.md."""
    device, path = results.machine["device"], docs / "benchmark-results.md"
    start, end = f"<!-- {device} results: written by python -m bench --docs -->", f"<!-- end of {device} results -->"
    before, _, rest = path.read_text(encoding="utf-8").partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise SystemExit(f"bench: {path} lacks the lines {start} and {end}")
    text = _with_chart(results, cases, docs, "images/speed.png" if device == "cpu" else f"images/speed-{device}.png")
    path.write_text(f"{before}{start}\n\n{text}\n{end}{after}", encoding="utf-8")
    print(f"wrote {path}")

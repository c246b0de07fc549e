"""One picture: how many times as fast as each baseline the training steps and the ops are."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.case import Case
from bench.report.names import BASELINES, title
from bench.report.results import Results
from bench.report.units import seconds, times

_COLOURS = "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7"
_LOSS = "#c1121f"


class Bar(NamedTuple):
    label: str
    baseline: str
    speedup: float


def _bars(results: Results, case: Case, name: str) -> list[Bar]:
    found = [(baseline, speedup) for baseline in BASELINES if (speedup := results.speedup(case, baseline))]
    label = f"{name} ({seconds(results.seconds(case, 'fused') or 0)})"
    return [Bar("" if index else label, *each) for index, each in enumerate(found)]


def _panel(axes: Any, heading: str, bars: list[Bar], colours: dict[str, str]) -> None:
    """Bars start at 1 on a logarithmic axis, so that a loss points left."""
    place, places = 0.0, []
    for bar in bars:
        place += 1.4 if bar.label else 0.9
        places.append(place)
        axes.barh(place, bar.speedup - 1, 0.8, left=1, color=colours[bar.baseline])
        text, colour = (times(bar.speedup), "black") if bar.speedup >= 1 else (f"{times(bar.speedup)}, slower", _LOSS)
        axes.text(max(bar.speedup, 1) * 1.04, place, text, va="center", fontsize=9, color=colour)
    least, most = min(0.9, *(0.8 * bar.speedup for bar in bars)), max(2, *(1.6 * bar.speedup for bar in bars))
    ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500) if least <= tick <= most]
    axes.set_xscale("log")
    axes.set(xlim=(least, most), ylim=(place + 1, 0.4))
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(places, [bar.label for bar in bars], fontsize=9)
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title(heading, loc="left", fontsize=11)


def draw(results: Results, cases: list[Case], path: Path) -> bool:
    """Whether there was anything to draw."""
    steps = [case for case in cases if case.part == "train" and case.size in ("sinusoid", "5w1s", "20w1s", "5w5s")]
    ops = {case.name: case for case in cases if (case.part, case.size) == ("op", "typical")}  # each one's last order
    panels = {
        "Training step": [bar for case in steps for bar in _bars(results, case, title(case))],
        "Ops at typical sizes, all orders": [bar for name, case in ops.items() for bar in _bars(results, case, name)],
    }
    panels = {heading: bars for heading, bars in panels.items() if bars}
    if panels:
        save(panels, BASELINES, f"Speed-up over each baseline, with our time in brackets: {results.hardware()}", path)
    return bool(panels)


def save(panels: dict[str, list[Bar]], baselines: dict[str, str], caption: str, path: Path) -> None:
    """`baselines` has the name in the legend of each that a bar may have."""
    colours = dict(zip(baselines, _COLOURS, strict=False))
    figure = Figure((max(8, 6 * len(panels)), 2 + 0.2 * max(map(len, panels.values()))), layout="constrained")
    for axes, (heading, bars) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        _panel(axes, heading, bars, colours)
    used = {bar.baseline for bars in panels.values() for bar in bars}
    handles = [Patch(color=colours[baseline], label=name) for baseline, name in baselines.items() if baseline in used]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, title="Baseline")
    figure.suptitle(caption)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)

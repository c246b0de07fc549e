"""The results as Markdown. A table has the rows that were measured, and is left out if there are none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from bench.case import Case
from bench.report.names import BASELINES, ORDERS, title
from bench.report.results import Results, ratio, record_id
from bench.report.units import megabytes, seconds, times

Row = Sequence[str]
_PARTS = {"op": "op", "layer": "layer", "train": "training step", "eval": "evaluation step"}


def _cell(show: Callable[[float], str], value: float | None) -> str:
    return "" if value is None else show(value)


def _gain(speedup: float | None) -> str:
    return "" if speedup is None else times(speedup) if speedup >= 1 else f"**{times(speedup)}, slower**"


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _table(heading: str, note: str, header: Row, rows: Iterable[Row]) -> str:
    rows = [row for row in rows if any(row[1:])]
    if not rows:
        return ""
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    return f"### {heading}\n\n{note}\n\n" + "\n".join(lines) + "\n"


class _Tables:
    def __init__(self, results: Results, cases: list[Case]) -> None:
        self.results, self.cases = results, cases
        self.probes = {case: self._rate(case, "torch", "best") for case in self._part("peak")}
        self.peak = max(filter(None, self.probes.values()), default=None)

    def _part(self, part: str) -> list[Case]:
        return [case for case in self.cases if case.part == part]

    def _rate(self, case: Case, side: str, statistic: str = "seconds") -> float | None:
        return ratio(case.flops, self.results.seconds(case, side, statistic))

    def _times(self, case: Case, *sides: str) -> list[str]:
        return [_cell(seconds, self.results.seconds(case, side)) for side in sides]

    def _memory(self, case: Case) -> list[str]:
        ours, theirs = (self.results.bytes(case, side) for side in ("fused", "reference"))
        return [_cell(megabytes, ours), _cell(megabytes, theirs), _cell(_percent, ratio(ours, theirs))]

    def _against(self, case: Case) -> list[str]:
        return [*self._times(case, "fused", "reference"), _gain(self.results.speedup(case))]

    def losses(self) -> str:
        rows = []
        for case in self.cases:
            for side, how in (("fused", ""), ("own_loop", ", own loop"), ("avx2", ", AVX2")):
                for baseline, name in BASELINES.items():
                    if (speedup := self.results.speedup(case, baseline, side)) and speedup < 1:
                        what = ORDERS[case.order] if case.part == "op" else _PARTS[case.part]
                        timed = self._times(case, side, baseline)
                        rows.append([f"{title(case)}, {what}{how}", name, *timed, times(speedup)])
        header = "Case", "Baseline", "Ours", "Theirs", "Speed-up"
        table = _table("Where we are slower", "Every time below that a baseline beats.", header, rows)
        return table or "No baseline was faster in any case below.\n"

    def training(self) -> str:
        note = (
            "Fused is the step of `dcn train`. Own loop is the same learner in a plain eager loop, as is the reference."
        )
        header = (
            "Learner",
            "Fused",
            "Reference",
            "Speed-up",
            "Own loop",
            "Its speed-up",
            "Memory",
            "Reference's",
            "Share",
        )
        rows = (
            [
                title(case),
                *self._against(case),
                *self._times(case, "own_loop"),
                _gain(self.results.speedup(case, side="own_loop")),
                *self._memory(case),
            ]
            for case in self._part("train")
        )
        return _table("Training step", note, header, rows)

    def rivals(self) -> str:
        header = "Learner and baseline", "Its step", "Its memory", "Speed-up of `dcn train`", "Of an own loop"
        rows = (
            [
                f"{title(case)}: {name}",
                *self._times(case, baseline),
                _cell(megabytes, self.results.bytes(case, baseline)),
                *(_gain(self.results.speedup(case, baseline, side)) for side in ("fused", "own_loop")),
            ]
            for case in self._part("train")
            for baseline, name in BASELINES.items()
            if baseline != "reference"
        )
        return _table("Other baselines", "The same training steps, from the same weights.", header, rows)

    def evaluation(self) -> str:
        header = "Learner", "Fused", "Reference", "Speed-up", "Memory", "Reference's", "Share"
        rows = ([title(case), *self._against(case), *self._memory(case)] for case in self._part("eval"))
        return _table("Evaluation step", "Adapting to a batch of tasks and answering its queries.", header, rows)

    def growth(self) -> str:
        by_size = {(case.part, case.name, case.size): case for case in self.cases if case.order in ("", "double")}

        def rows() -> Iterator[Row]:
            for (part, name, size), case in by_size.items():
                if "tenfold" in size:
                    base = by_size[part, name, "typical" if part == "op" else size.partition("_tenfold")[0]]
                    growths = (
                        ratio(measure(case, side), measure(base, side))
                        for measure in (self.results.seconds, self.results.bytes)
                        for side in ("fused", "reference")
                    )
                    yield [f"{title(case)}, {_PARTS[part]}", *(_cell(times, growth) for growth in growths)]

        header = "Case", "Time", "Reference's", "Memory", "Reference's"
        return _table("Growth", "The cost of ten times the work, over that of the paper's size.", header, rows())

    def ops(self) -> str:
        def rows() -> Iterator[Row]:
            for name, group in groupby(self._part("op"), title):
                orders, cells = list(group), []
                for case in orders:
                    ours, gain = self._times(case, "fused")[0], _gain(self.results.speedup(case))
                    cells.append(f"{ours} ({gain})" if gain else ours)
                shares = [_cell(_percent, ratio(self._rate(case, "fused"), self.peak)) for case in orders]
                share = " / ".join(each or "-" for each in shares) if any(shares) else ""
                yield [name, *cells, *[""] * (len(ORDERS) - len(cells)), share]

        note = "The fused time, and its speed-up over the reference. The last column is for the three orders in turn."
        return _table("Ops", note, ("Op and size", *ORDERS.values(), "Share of peak"), rows())

    def layers(self) -> str:
        rows = ([title(case), *self._against(case)] for case in self._part("layer"))
        header = "Layer and size", "Fused", "Reference", "Speed-up"
        return _table("Layers", "Forward, backward and double backward together.", header, rows)

    def processor(self) -> str:
        machine, speedup = self.results.machine, self.results.speedup
        note = (
            f"Ops are timed through all their orders. Only our kernels change to AVX2: torch stays on "
            f"{machine.get('torch_instruction_set')}, in the reference and in its own share of a step."
        )
        threads = f"Gain from {machine['threads']} threads"
        header = "Case", "One thread", threads, "AVX2", "Gain from AVX-512", "AVX2 over the reference"
        rows = (
            [
                title(case),
                *self._times(case, "one_thread"),
                _gain(speedup(case, "one_thread")),
                *self._times(case, "avx2"),
                _gain(speedup(case, "avx2")),
                _gain(speedup(case, side="avx2")),
            ]
            for case in self.cases
        )
        return _table("Threads and instruction sets", note, header, rows)

    def probes_of_peak(self) -> str:
        rows = ([title(case), _cell(lambda x: f"{x / 1e9:,.0f}", rate)] for case, rate in self.probes.items())
        return _table("Measured peak", "The peak is the best of these, in torch.", ("Probe", "GFLOP/s"), rows)

    def missing(self) -> str:
        names = [record_id(kind, c, side) for c in self.cases for side in c.sides for kind in ("time", "memory")]
        reasons: dict[str, list[str]] = {}
        for name in names:
            for outcome in ("failed", "skipped"):
                if (reason := self.results.records.get(name, {}).get(outcome)) is not None:
                    reasons.setdefault(f"{outcome}: {reason}".replace("|", "\\|"), []).append(f"`{name}`")
        rows = ([reason, ", ".join(found)] for reason, found in reasons.items())
        return _table("Not measured", "A side with a wrong answer is not timed.", ("Why", "What"), rows)


def markdown(results: Results, cases: list[Case], chart: str | None) -> str:
    machine, tables = results.machine, _Tables(results, cases)
    setting = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    if machine["device"] == "cpu":
        setting += f". Our kernels use {machine['instruction_set']}, and torch uses {machine['torch_instruction_set']}"
    parts = [
        f"## On {results.hardware()}\n\n{machine['system']}, {setting}. All in float32.\n",
        f"![Speed-ups over the baselines]({chart})\n" if chart else "",
        tables.losses(),
        tables.missing(),
        tables.training(),
        tables.rivals(),
        tables.evaluation(),
        tables.growth(),
        tables.ops(),
        tables.layers(),
        tables.processor(),
        tables.probes_of_peak(),
    ]
    return "\n".join(filter(None, parts))

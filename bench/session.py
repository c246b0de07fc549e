"""The pytest plugin that gives the suite its cases and keeps what it measures."""

from __future__ import annotations

import multiprocessing
import sys
import time
from collections.abc import Iterator
from typing import Any

import pytest
import torch

from bench import memory
from bench.case import Case
from bench.report.results import Results, record_id
from bench.report.units import megabytes, seconds

_BUDGETS = {"peak": 0.5, "op": 0.08, "layer": 0.1, "train": 0.6, "eval": 0.2}  # seconds of timed rounds for each side


def _name(item: Any) -> str:
    return record_id(item.originalname.removeprefix("test_"), *map(item.callspec.params.get, ("case", "side")))


class Session:
    def __init__(self, cases: list[Case], device: torch.device, compile: bool, results: Results) -> None:
        self._cases, self._device, self._compile, self._results = cases, device, compile, results
        self._measured: dict[str, Any] = {}
        forks = device.type == "cpu" and sys.platform == "linux"
        self._done: Any = multiprocessing.RawValue("i", 0) if forks else None
        self._unfinished: Any = multiprocessing.RawValue("b", False)

    def run(self, arguments: list[str]) -> int:
        """Run pytest. On a Linux CPU that is done in forks, since a kept heap never shrinks."""
        if self._done is None:
            return pytest.main(arguments, [self])
        statuses = []
        while not statuses or self._unfinished.value:
            self._unfinished.value = False
            process = multiprocessing.get_context("fork").Process(
                target=lambda: sys.exit(int(pytest.main(arguments, [self])))
            )
            process.start()
            process.join()
            statuses.append(abs(process.exitcode or 0))
            if self._results.path.exists():
                self._results.records = Results.read(self._results.path).records
        return max(statuses)

    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """In a fork: go on from where the last one stopped, until a case has worn the heap."""
        if self._done is None or session.testsfailed:
            return None
        items: list[Any] = session.items[self._done.value :]
        for item, following in zip(items, [*items[1:], None], strict=False):
            ends_case = following is not None and following.callspec.params["case"] is not item.callspec.params["case"]
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            self._done.value += 1
            if ends_case and memory.heap_is_worn():
                self._unfinished.value = True
                break
        return True

    @pytest.fixture
    def device(self) -> torch.device:
        return self._device

    @pytest.fixture
    def budget(self, case: Case) -> float:
        return _BUDGETS[case.part]

    @pytest.fixture
    def result(self) -> dict[str, Any]:
        self._measured = {}
        return self._measured

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        timed = metafunc.function.__name__ == "test_time"
        pairs = [
            pytest.param(case, side, id=f"{case.id}-{side}")
            for case in self._cases
            for side in (case.sides if timed else case.memory)
            if self._compile or side != "compiled"
        ]
        metafunc.parametrize(("case", "side"), pairs)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        item.extra_keyword_matches.add(_name(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: pytest.CallInfo) -> Iterator[None]:
        report: Any = yield
        if call.when != "call":
            return report  # type: ignore[return-value]
        name = _name(item)
        if call.excinfo is None:
            record = self._measured
            shown = seconds(record["seconds"]) if "seconds" in record else megabytes(record["bytes"])
        else:
            first_line = str(call.excinfo.value).strip().partition("\n")[0]
            record = {"skipped": first_line} if report.skipped else {"failed": f"{call.excinfo.typename}: {first_line}"}
            shown = f"skipped: {first_line}" if report.skipped else f"FAILED\n{report.longreprtext}"
        print(f"{name:<60} {shown}", flush=True)
        self._results.add(name, {**record, "wall": round(call.duration, 2), "date": time.strftime("%Y-%m-%d")})
        return report  # type: ignore[return-value]

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str]:
        return report.outcome if report.when == "call" or report.failed else "", "", ""  # no progress letters

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext)

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_benchmark_group_stats(self) -> list[object]:
        return []  # the report has the tables

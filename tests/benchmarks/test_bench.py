"""The benchmark's answers and its report. Nothing here depends on how long anything takes."""

import dataclasses
import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import dcn_kernels as dk
from bench import memory, networks, rivals
from bench.__main__ import main
from bench.case import Unavailable, WrongAnswer, check, reference_answer
from bench.cases import all_cases, loops, ops, orders
from bench.cases.workloads import WORKLOADS, Workload
from bench.report import write_docs
from bench.report.results import Results, record_id
from dcn_kernels.backends import cpu
from dcn_meta.models import NETWORKS

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
CASES = {case.id: case for case in all_cases("cpu")}
SMALL = [name for name in CASES if "-small" in name or name in ("train-dcn-sinusoid", "train-maml-sinusoid")]
MACHINE = {
    "device": "cpu",
    "processor": "Some CPU",
    "threads": 2,
    "instruction_set": "AVX512",
    "torch_instruction_set": "AVX512",
    "system": "Linux",
    "versions": {"torch": "2.11"},
}
needs_extension = pytest.mark.skipif(bool(cpu.unavailable()), reason="the C++ extension is not built")


def test_covers_every_op_layer_and_learner():
    def names(part):
        return {case.name for case in CASES.values() if case.part == part}

    assert names("op") == {name for name in dk.__all__ if ".ops." in getattr(getattr(dk, name), "__module__", "")}
    classes = [each for each in map(vars(dk.nn).get, dk.nn.__all__) if isinstance(each, type)]
    modules = {each.__name__ for each in classes if issubclass(each, torch.nn.Module)}
    assert names("layer") == modules - {"DCNLayer", "GeneratedLayer"} | {"Conv1d", "Conv2d", "Linear"}
    assert names("train") == names("eval") == set(NETWORKS)


@needs_extension
@pytest.mark.parametrize("name", SMALL)
def test_sides_agree(name):
    case = CASES[name]
    expected = reference_answer(case, CPU)
    for side in sorted(case.sides.keys() - {"reference", "compiled", "captured"}):
        if side == "higher":
            pytest.importorskip("higher")
        build, setting = case.sides[side]
        with setting(CPU):
            assert check(build(CPU).answer(), expected, case.tolerance) <= case.tolerance


@needs_extension
@pytest.mark.parametrize("method", ["dcn", "maml", "proto", "matching"])
def test_copies_of_the_tasks_keep_the_meta_gradient(method):
    once, twice = (dataclasses.replace(WORKLOADS["small"], copies=copies) for copies in (1, 2))
    assert check(loops.own_loop(method, twice, CPU).answer(), loops.own_loop(method, once, CPU).answer(), 1) < 0.02


@needs_extension
def test_the_check_sees_missing_second_order_terms(monkeypatch):
    case, spec = CASES["train-dcn-small"], Workload.spec
    expected = reference_answer(case, CPU)
    monkeypatch.setattr(Workload, "spec", lambda *arguments: dataclasses.replace(spec(*arguments), first_order=True))
    with pytest.raises(WrongAnswer, match="meta-gradient is off"):
        check(case.sides["fused"].build(CPU).answer(), expected, case.tolerance)


def test_the_check_refuses_nan():
    with pytest.raises(WrongAnswer):
        check({"output": torch.tensor([torch.nan])}, {"output": torch.ones(1)}, 1.0)


def test_memory_counts_what_has_been_freed():
    try:
        peak = memory.peak_bytes(CASES["op-decoder_mix-typical-forward"], "reference", CPU)
    except Unavailable as error:
        pytest.skip(str(error))
    heads = 32 * 9 * 64 * 64 * 16 * 4
    assert 2 * heads < peak < 5 * heads


@pytest.fixture
def results(tmp_path):
    """Made-up figures: we take 1 ms and 1 MB, and every baseline four times that, but for one loss and one failure."""
    results = Results(tmp_path / "results.json", MACHINE)
    for case in CASES.values():
        for side in case.sides:
            cost = 1 if side in ("fused", "own_loop", "avx2") else 4
            results.records[record_id("time", case, side)] = {"seconds": cost / 1e3, "best": cost / 1e3}
            results.records[record_id("memory", case, side)] = {"bytes": cost * 1e6}
    results.add("time-op-task_linear-typical-double-reference", {"seconds": 0.5e-3})
    results.add("time-train-leo-5w1s-fused", {"failed": "WrongAnswer: loss is off"})
    return results


def test_report_shows_wins_losses_and_failures(results, tmp_path):
    assert main(["--report-only", "--out", str(tmp_path)]) == 0
    report = (tmp_path / "report.md").read_text()
    assert "## On Some CPU, 2 threads" in report
    assert "| DCN, 5-way 1-shot | 1.00 ms | 4.00 ms | 4.0x | 1.00 ms | 4.0x | 1 MB | 4 MB | 25% |" in report
    assert "| `task_linear`, typical, + double backward | reference, eager | 1.00 ms | 500 us | 0.50x |" in report
    assert "| failed: WrongAnswer: loss is off | `time-train-leo-5w1s-fused` |" in report


def test_docs_change_only_between_their_markers(results, tmp_path):
    pytest.importorskip("matplotlib")
    page = Path(shutil.copy(ROOT / "docs" / "benchmark-results.md", tmp_path))
    old = page.read_text()
    write_docs(results, list(CASES.values()), tmp_path)
    new = page.read_text()
    assert new.count("Some CPU") == 1
    assert new.partition("<!-- cpu results")[0] == old.partition("<!-- cpu results")[0]
    assert new.partition("<!-- end of cpu")[2] == old.partition("<!-- end of cpu")[2]
    assert (tmp_path / "images" / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_a_rerun_keeps_other_results_but_never_another_machines(results):
    Results.resume(results.path, MACHINE).add("time-train-dcn-5w1s-fused", {"seconds": 2.0})
    assert json.loads(results.path.read_text())["records"] == {
        **results.records,
        "time-train-dcn-5w1s-fused": {"seconds": 2.0},
    }
    with pytest.raises(ValueError, match="threads 2, not 8"):
        Results.resume(results.path, {**MACHINE, "threads": 8})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--device", "tpu"], "must be cpu"), (["--device", "cuda:99"], "no device"), (["--report-only"], "results.json")],
)
def test_bad_arguments_get_one_line(arguments, message, tmp_path, capsys):
    assert main([*arguments, "--out", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_an_op_in_parts_gives_the_whole_answer():
    make = partial(ops.decoder_mix, 6, 1, 8, 4, 8, 4)
    with dk.use_backend("reference"):
        whole, parts = orders.build(make, "double", CPU).answer(), orders.in_parts(make, "double", 3, CPU)
    assert check(parts, whole, 1) < 1e-5


@pytest.mark.parametrize("side", ["torch.func", "jax", "ours"])
def test_rivals_compute_the_same_meta_gradient(side):
    if side == "jax":
        pytest.importorskip("jax")
    grads = [rivals.flattened(rivals.make_step("mlp", each)()) for each in (side, "task loop")]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-6)


def test_the_rivals_table_compares_with_the_best_of_them():
    sides = {"task loop": (8.0, 20.0), "torch.func": (6.0, 90.0), "ours": (12.0, 30.0)}
    rows = {side: rivals.Measurement(ms, mb, [1.0]) for side, (ms, mb) in sides.items()}
    assert rivals.table_row("mlp", rows) == "| `mlp` | 12 ms | torch.func, 6 ms | 0.5x | 30 MB | 20 MB |"
    rows["ours"] = rivals.Measurement(1.0, 1.0, [2.0])
    with pytest.raises(WrongAnswer, match="ours"):
        rivals.table_row("mlp", rows)
    assert set(rivals.JAX_WORKLOADS) <= set(networks.WORKLOADS)

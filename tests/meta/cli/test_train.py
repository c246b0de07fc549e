import json
import re
import sys
import time
from pathlib import Path

import pytest
import torch

import dcn_meta
from dcn_meta.training import trainer
from dcn_meta.training.folder import RunFolder
from support.images import numbered, write_classes
from support.runs import TinyLearner, assert_same_run, contents, python

TRAIN = "train blobs --steps 6 --tasks 4"


def test_help_does_not_import_torch():
    script = (
        "import sys; from dcn_meta import cli; cli.run([]); cli.run(['train', '-h']); print('torch' in sys.modules)"
    )
    result = python("-c", script)
    assert "predict" in result.stdout
    assert result.stdout.endswith("False\n")


def test_every_export_exists():
    assert all(getattr(dcn_meta, name) for name in dcn_meta.__all__)
    assert not hasattr(dcn_meta, "torch")


def test_the_sinusoid_error_falls_and_the_run_loads(dcn):
    out = dcn("train sinusoid --out run --steps 60 --inner-steps 1 --snapshots 1 --log-every 25").out
    before, after = map(float, re.findall(r"mean squared error (\S+)", out))
    assert after < 0.8 * before
    records = RunFolder("run").read_metrics()
    assert [record["step"] for record in records] == [25, 50, 60]
    state = torch.get_rng_state()
    learner = dcn_meta.load("run")
    assert torch.equal(state, torch.get_rng_state())
    assert not learner.training
    assert learner.layers[0].decoder is learner.layers[1].decoder
    source = dcn_meta.data.Sinusoid().episodes("val", shots=5)
    assert dcn_meta.evaluate(learner, source, records[-1]["val_episodes"]).mean == pytest.approx(records[-1]["val_mse"])


def test_a_logged_loss_is_the_mean_since_the_last(dcn, tiny):
    dcn(TRAIN, "--out each --log-every 1")
    dcn(TRAIN, "--out rare --log-every 4 --snapshots 1")
    each, rare = ([record["loss"] for record in RunFolder(run).read_metrics()] for run in ("each", "rare"))
    assert rare == pytest.approx([sum(each[:4]) / 4, sum(each[4:]) / 2])
    assert_same_run("each", "rare")


def test_seconds_leave_validation_out(dcn, tiny, monkeypatch):
    clock, evaluate, meta_loss = [0], trainer.evaluate, TinyLearner.meta_loss

    def taking(seconds, function):
        def timed(*arguments, **keywords):
            clock[0] += seconds
            return function(*arguments, **keywords)

        return timed

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(trainer, "evaluate", taking(100, evaluate))
    monkeypatch.setattr(TinyLearner, "meta_loss", taking(1, meta_loss))
    dcn(TRAIN, "--out run --no-capture --set val_episodes=2")
    assert [record["seconds"] for record in RunFolder("run").read_metrics()] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a data set"),
        ("cifar", "should be 'sinusoid'"),
        ("sinusoid --stepz 3", "--stepz"),
        ("sinusoid --steps many", "--steps"),
        ("sinusoid --steps 0", "steps should be greater than or equal to 1"),
        ("sinusoid --lr nan", "optimizer.lr"),
        ("sinusoid --seed -1", "seed"),
        ("sinusoid --inner-steps -1", "steps"),
        ("sinusoid --inner-lr -1", "inner lr"),
        ("sinusoid --method proto", "only classifies"),
        ("sinusoid --model dcn4", "images"),
        ("sinusoid --tasks 2 --chunks 3", "too few for 3 chunks"),
        ("sinusoid --device tpu", "'tpu'"),
        ("sinusoid --device cuda:99", "no device cuda:99"),
        ("sinusoid --backend fast", "backend should be"),
        ("sinusoid --data here", "take no --data"),
        ("sinusoid --set lr=1", "did you mean optimizer.lr"),
        ("sinusoid --set lr", "NAME=VALUE"),
        ("sinusoid --config missing.json", "missing.json"),
        ("sinusoid --resume --overwrite", "contradict"),
        ("blobs --ways 1", "data.ways"),
        ("blobs --method maml --train-ways 9", "cannot differ from --ways 5"),
        ("blobs --model conv6", "no conv6 network"),
        ("blobs --backbone resnet18", "train folder"),
        ("folder", "needs --data"),
        ("omniglot --data [red]missing", "[red]missing"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(dcn, arguments, message):
    assert message in dcn.refuses("train --out run", arguments)
    assert not list(Path().iterdir())


def test_a_folder_that_cannot_work_is_refused_before_training(dcn):
    write_classes(Path("photos"), {**numbered(15, 4), "rare": 2})
    assert re.search(r"'rare'.* 2 images.* 4", dcn.refuses("train folder --data photos --shots 3 --out run"))
    assert "need 18" in dcn.refuses("train folder --data photos --ways 6 --out run")
    assert "2" in dcn.refuses("train folder --data photos --size 2 --out run")
    Path("photos/rare/broken.png").write_bytes(b"<html>")
    assert "broken.png" in dcn.refuses("train folder --data photos --out run")
    assert not Path("run").exists()


def test_a_run_is_never_overwritten_unasked(dcn, tiny, tmp_path):
    dcn(TRAIN, "--out run --set val_episodes=2")
    Path("run/notes.txt").write_text("mine")
    before = contents(tmp_path)
    assert "--overwrite" in dcn.refuses(TRAIN, "--out run")
    assert "is a file" in dcn.refuses(TRAIN, "--out run/notes.txt --overwrite")
    dcn.refuses(TRAIN, "--out run --overwrite --ways 1")
    with RunFolder("run").lock():
        assert "another process" in dcn.refuses(TRAIN, "--out run --overwrite")
    assert contents(tmp_path) == before
    dcn(TRAIN, "--out run --overwrite --steps 2 --snapshots 1")
    assert (RunFolder("run").snapshot_steps(), len(RunFolder("run").read_metrics())) == ([2], 2)
    assert Path("run/notes.txt").read_text() == "mine"


def test_anothers_settings_file_is_not_overwritten(dcn, tiny):
    Path("settings.json").write_text("{}")
    assert "settings.json exists" in dcn.refuses(TRAIN, "--out .")


def test_the_settings_file_runs_again_and_can_be_edited(dcn, tiny):
    dcn(TRAIN, "--out first --seed 3 --lr 0.02")
    dcn("train --config first/settings.json --out second")
    assert_same_run("first", "second")
    settings = json.loads(Path("first/settings.json").read_text())
    settings["data"]["ways"] = 3
    Path("edited.json").write_text(json.dumps(settings))
    dcn("train --config edited.json --steps 2 --out third")
    assert (dcn_meta.load("third").outputs, RunFolder("third").read_checkpoint().step) == (3, 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--method dcn --no-choice --first-order --bfloat16", {"learner.choice": False, "learner.first_order": True}),
        (
            "--no-context-encoder --no-intertask-norm",
            {"learner.context_encoder": False, "learner.intertask_norm": False},
        ),
        ("--method maml --rates learned --transductive", {"learner.rates": "learned", "learner.transductive": True}),
        ("--method matching --recipe paper --backend reference", {"learner.learned_temperature": False}),
    ],
)
def test_options_reach_the_learner(dcn, options, expected):
    dcn(TRAIN, options, "--out run")
    assert RunFolder("run").read_checkpoint().settings.items() >= expected.items()


def test_the_bar_shows_on_a_terminal(dcn, tiny, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "1/6" in dcn(TRAIN, "--out run").err


def test_tensorboard_is_optional(dcn, tiny, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    dcn(TRAIN, "--out run --tensorboard --stop-at 3")
    dcn("train --out run --resume")
    losses = [event.value for event in events.EventAccumulator("run/tensorboard").Reload().Scalars("loss")]
    assert losses == pytest.approx([record["loss"] for record in RunFolder("run").read_metrics()])
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert "`tensorboard` extra" in dcn.refuses(TRAIN, "--out other --tensorboard")
    assert not Path("other").exists()


def test_info_names_every_backend(dcn):
    facts = dcn("info --json").json
    assert facts["torch"] == torch.__version__
    assert all(facts[f"backend {name}"].startswith(("available", "missing: ")) for name in ("cpu", "triton"))


def test_training_tasks_may_differ_from_those_that_are_scored(dcn, monkeypatch):
    shapes, meta_loss = set(), dcn_meta.ProtoNet.meta_loss

    def watched(self, support_x, support_y, query_x, query_y):
        shapes.add((support_y.shape[1], query_y.shape[1]))
        return meta_loss(self, support_x, support_y, query_x, query_y)

    monkeypatch.setattr(dcn_meta.ProtoNet, "meta_loss", watched)
    dcn(TRAIN, "--out run --method proto --ways 3 --shots 2 --queries 4 --train-ways 7 --train-queries 1")
    assert shapes == {(14, 7)}
    assert dcn("eval run --episodes 2 --json").json.items() >= {"ways": 3, "queries": 4}.items()


def test_a_recipe_gives_every_chunk_a_task(dcn):
    dcn("train blobs --method proto --steps 1 --chunks 40 --out run")
    assert RunFolder("run").read_checkpoint().settings["tasks"] == 40

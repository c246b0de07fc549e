import json
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch

from dcn_meta.training.files import write_atomically
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.step import OuterStep
from support.runs import TinyLearner, assert_same_run, contents, history, python

TRAIN = "train blobs --steps 10 --tasks 4 --snapshots 5 --set val_episodes=3 --set optimizer.amsgrad=true"


def before_step(monkeypatch, number, action):
    take = OuterStep.__call__

    def hooked(self):
        if self.done + 1 == number:
            action(self)
        return take(self)

    monkeypatch.setattr(OuterStep, "__call__", hooked)


@pytest.mark.parametrize("options", ["--method dcn", "--method lgm --chunks 2", "--method leo"])
def test_ten_steps_equal_five_and_five(dcn, options):
    dcn(TRAIN, options, "--out whole")
    assert "--resume" in dcn(TRAIN, options, "--out parts --stop-at 5").err
    assert RunFolder("parts").read_checkpoint().step == 5
    dcn("train --out parts --resume")
    assert_same_run("whole", "parts")
    assert history("whole") == history("parts")
    seconds = [record["seconds"] for record in RunFolder("parts").read_metrics()]
    assert seconds == sorted(seconds)


def test_a_kill_during_a_save_loses_nothing(dcn, tiny):
    script = f"""
import os, signal
from dcn_meta import cli, models
from support.runs import TinyLearner

def die_half_way(descriptor):
    if os.path.exists("killed/snapshots/step-0000006.safetensors"):
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), signal.SIGKILL)

models.build_learner, os.fsync = TinyLearner, die_half_way
cli.run("{TRAIN} --out killed".split())
"""
    assert python("-c", script).returncode == -signal.SIGKILL
    assert (RunFolder("killed").read_checkpoint().step, history("killed")[-1]["step"]) == (4, 6)
    with RunFolder("killed").metrics.open("a") as file:
        file.write('{"step": 7, "lo')
    dcn(TRAIN, "--out killed --resume")
    dcn(TRAIN, "--out whole")
    assert_same_run("whole", "killed")
    assert history("whole") == history("killed")
    assert not list(Path("killed").rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_after_the_step(dcn, tiny, monkeypatch, number):
    dcn(TRAIN, "--out whole")
    usual = signal.getsignal(number)
    before_step(monkeypatch, 3, lambda _: signal.raise_signal(number))
    dcn(TRAIN, "--out stopped --log-every 100", status=128 + number)
    assert RunFolder("stopped").read_checkpoint().step == 3
    assert signal.getsignal(number) == usual
    dcn("train --out stopped --resume")
    assert_same_run("whole", "stopped")


def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(dcn, tiny, monkeypatch):
    dcn(TRAIN, "--out good --stop-at 4")
    before_step(monkeypatch, 5, lambda step: step.optimizer.values.fill_(torch.nan))
    message = dcn(TRAIN, "--out bad --log-every 100", status=1).err.splitlines()[-1]
    assert all(part in message for part in ("not finite at step 5", "--lr", "checkpoint of step 4"))
    assert_same_run("good", "bad")


def test_weights_that_are_not_finite_are_never_saved(dcn, tiny, monkeypatch):
    def finite_loss_with_nan_gradient(self, *batch):
        return (self.rate * 0).sqrt()

    monkeypatch.setattr(TinyLearner, "meta_loss", finite_loss_with_nan_gradient)
    assert "gradients are not finite at step 1" in dcn(TRAIN, "--steps 1 --out run", status=1).err
    saved = RunFolder("run").read_checkpoint()
    assert all(tensor.isfinite().all() for tensor in (*saved.learner.values(), *saved.optimizer.values()))


def test_a_rate_that_is_too_high_can_be_lowered_on_resuming(dcn):
    assert "not finite" in dcn("train sinusoid --method maml --steps 6 --lr 1e9 --out run", status=1).err
    dcn("train --resume --lr 1e-3 --out run")
    assert history("run")[-1]["loss"] < 100


def test_the_checkpoint_is_renewed_between_snapshots(dcn, tiny, monkeypatch):
    before_step(monkeypatch, 8, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dcn(TRAIN, "--out run --snapshots 1 --set save_seconds=0")
    assert RunFolder("run").read_checkpoint().step == 7


def test_a_run_resumes_only_as_the_same_experiment(dcn, tiny, tmp_path):
    assert "not a run folder" in dcn.refuses(TRAIN, "--out run --resume")
    dcn(TRAIN, "--out run")
    before = contents(tmp_path)
    assert "data.ways = 5" in dcn.refuses("train --out run --resume --ways 3")
    assert "data.name" in dcn.refuses("train lines --out run --resume")
    assert "has taken 10 steps" in dcn.refuses("train --out run --resume --steps 9")
    dcn(TRAIN, "--out run --resume")
    assert contents(tmp_path) == before
    file = RunFolder("run").settings
    file.write_text(json.dumps({**json.loads(file.read_text()), "steps": 12}))
    dcn("train --out run --resume")
    assert [record["step"] for record in history("run")] == list(range(1, 13))


def test_damaged_foreign_and_newer_checkpoints_are_named(dcn, tiny):
    dcn(TRAIN, "--out run --stop-at 1")
    path, weights = RunFolder("run").checkpoint, {"learner/x": torch.ones(1)}
    for content, message in [
        (path.read_bytes()[:-9], "is damaged"),
        (safetensors.torch.save(weights), "not a checkpoint"),
        (safetensors.torch.save(weights, {"dcn_meta": '{"format": 99}'}), "format 99"),
    ]:
        path.write_bytes(content)
        assert message in dcn.refuses("eval run")
        assert message.replace("not a checkpoint", "holds no run") in dcn.refuses("train --out run --resume")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", b"new")
    assert contents(tmp_path) == {tmp_path / "file": b"old"}

"""`fit`, on learners and task sets that the command knows nothing of."""

import json
import signal
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import dcn_meta
from dcn_meta.data import ClassArrays, Sinusoid
from dcn_meta.training.folder import RunFolder
from support import own_run
from support.own_run import fit, learner
from support.runs import assert_same_run, contents, free_port, history, python

pytestmark = pytest.mark.usefixtures("dcn")


def points(classes=None):
    labels = torch.arange(12).repeat(8)
    x = torch.cat((3 * torch.randn(12, 4)[labels], 10 * torch.randn(96, 4)), 1)  # the last four columns are noise
    return ClassArrays(x, labels, classes, min_classes=3)


def test_a_module_learns_from_arrays_and_loads_again():
    data, own = points(), dcn_meta.ProtoNet(nn.Linear(8, 8))
    validation, state = data.episodes("val", ways=3, shots=2), torch.get_rng_state()
    before = dcn_meta.evaluate(own, validation, 20).mean
    outcome = dcn_meta.fit(own, data, "run", steps=60, tasks=4, ways=3, shots=2, lr=np.float32(0.03), val_episodes=20)
    assert torch.equal(state, torch.get_rng_state())
    assert (outcome.step, outcome.score) == (60, dcn_meta.evaluate(own, validation, 20))
    assert outcome.score.mean > before + 0.2
    loaded = dcn_meta.load("run", dcn_meta.ProtoNet(nn.Linear(8, 8)))
    assert not loaded.training
    assert safetensors.torch.save(loaded.state_dict()) == safetensors.torch.save(own.state_dict())


def test_it_survives_a_kill_and_resumes_bit_for_bit():
    killed = python(own_run.__file__, "killed", '{"kill_in_call": 7, "resume": true}')
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (RunFolder("killed").read_checkpoint().step, history("killed")[-1]["step"]) == (4, 5)
    dcn_meta.fit(learner(seed=1), Sinusoid(), "killed", resume=True)
    assert fit("whole").score == fit("killed", resume=True).score  # a finished run is only scored
    assert_same_run("whole", "killed")
    assert history("whole") == history("killed")


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no distributed package")
@pytest.mark.slow
def test_two_ranks_stop_and_resume_and_equal_one_process_with_two_chunks():
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    result = python(*torchrun.split(), own_run.__file__, "two", '{"stop_at": 3}', '{"resume": true}')
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("in 2 processes") == 2
    fit("one", chunks=2)
    assert_same_run("one", "two")


def test_a_signal_saves_and_ends_the_script():
    own = learner()
    own.net.register_forward_hook(lambda *_: raise_once())
    pending = [signal.SIGTERM]

    def raise_once():
        if pending and Path("run/snapshots/step-0000002.safetensors").exists():
            signal.raise_signal(pending.pop())

    with pytest.raises(SystemExit) as stop:
        fit("run", own)
    assert (stop.value.code, RunFolder("run").read_checkpoint().step) == (143, 3)


def test_python_code_runs_in_every_step_unless_capture_is_asked_for(monkeypatch):
    calls, meta_loss = deque(), dcn_meta.MAML.meta_loss  # a list that changed would be a reason to record again
    monkeypatch.setattr(dcn_meta.MAML, "meta_loss", lambda *batch: calls.append(1) or meta_loss(*batch))
    fit("plain", steps=12)
    assert len(calls) == 1 + 12
    calls.clear()
    fit("captured", steps=12, capture=True)
    assert len(calls) <= 1 + 4
    assert_same_run("plain", "captured")


def test_a_buffer_that_is_assigned_is_averaged_like_one_changed_in_place():
    class Tracking(dcn_meta.Learner):
        def __init__(self, in_place):
            super().__init__()
            self.in_place, self.gain = in_place, nn.Parameter(torch.ones(()))
            self.register_buffer("mean", torch.zeros(()))

        def adapt(self, support_x, support_y):
            if self.training:
                mean = self.mean.lerp(support_y.mean(), 0.1)
                self.mean = self.mean.copy_(mean) if self.in_place else mean

        def predict(self, state, query_x):
            return self.gain * query_x + self.mean

    for in_place in (False, True):
        fit(str(in_place), Tracking(in_place), chunks=2)
    assert_same_run("False", "True")
    assert RunFolder("True").read_checkpoint().learner["mean"] != 0


def test_a_task_set_needs_no_validation_split():
    data, own = points({"train": range(12)}), dcn_meta.ProtoNet(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="val"):
        dcn_meta.fit(own, data, "run", steps=2)
    assert dcn_meta.fit(own, data, "run", steps=2, val_episodes=0).score is None


def test_it_resumes_only_the_same_experiment(dcn, tmp_path):
    fit("run", stop_at=2)
    before, frozen = contents(tmp_path), learner()
    frozen.net.body[0].requires_grad_(False)
    for keywords, message in [
        ({"shots": 3}, "data.shots = 4"),
        ({"own": learner(width=7)}, r"'net.body.0.bias' is \[6\] there, and \[7\] here"),
        ({"own": frozen}, "other parameters .* 'net.body.0.bias'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit("run", resume=True, **keywords)
    with pytest.raises(FileExistsError, match="resume=True"):
        fit("run")
    assert "dcn_meta.fit" in dcn.refuses("train --resume --out run")
    assert "dcn_meta.load(run, learner)" in dcn.refuses("eval run")
    assert contents(tmp_path) == before

    own, data = dcn_meta.ProtoNet(nn.Linear(8, 8)), points({"train": range(6), "val": range(6, 12)})
    dcn_meta.fit(own, data, "classes", steps=2, stop_at=1)
    with pytest.raises(ValueError, match="another split"):
        dcn_meta.fit(own, points({"train": range(6, 12), "val": range(6)}), "classes", resume=True)


def test_its_settings_file_can_be_edited_and_its_curves_drawn(dcn):
    fit("run")
    file = RunFolder("run").settings
    file.write_text(json.dumps({**json.loads(file.read_text()), "steps": 10}))
    assert dcn_meta.fit(learner(), Sinusoid(), "run", resume=True).step == 10
    pytest.importorskip("matplotlib")
    assert dcn("plot run").out.split() == [str(Path("run/plots/curves.png"))]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"learner": nn.Linear(1, 1)}, TypeError, r"MAML\(net\)"),
        ({"data": Sinusoid().episodes("train")}, TypeError, "takes a TaskSet"),
        ({"stepz": 3}, ValueError, "did you mean steps"),
        ({"lr": -1}, ValueError, "optimizer.lr should be greater than 0"),
        ({"stop_at": 0}, ValueError, "stop_at"),
        ({"learner": dcn_meta.MAML(nn.Linear(1, 3))}, ValueError, "outputs' shape"),
        ({"learner": dcn_meta.MAML(nn.Linear(1, 3), loss=lambda y, _: y.mean())}, ValueError, "cannot score"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(changes, error, message):
    with pytest.raises(error, match=message):
        dcn_meta.fit(**{"learner": learner(), "data": Sinusoid(), "out": "run", "shots": 2} | changes)
    assert not list(Path().iterdir())

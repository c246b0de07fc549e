"""Rival processes, kills, full disks and damaged or missing files."""

import errno
import itertools
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import safetensors.torch
import torch

import dcn_meta
from dcn_meta.data import Synthetic
from dcn_meta.training import datasets, trainer
from dcn_meta.training.checkpoint import Checkpoint
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.saved import SavedWeights
from dcn_meta.training.step import OuterStep
from support.images import numbered, write_classes
from support.runs import TinyLearner, assert_same_run, contents, history

TRAIN = "train blobs --steps 6 --tasks 4 --snapshots 3 --set val_episodes=3"
PHOTOS = "train folder --data photos --ways 2 --size 16 --steps 4 --tasks 1 --snapshots 2 --set val_episodes=2"
PHOTOS += " --model conv4"  # whose recipe stands for its best snapshot
PREDICT = "predict run --support photos query.png"


class Killed(BaseException):
    pass


def kill(*_, **__):
    raise Killed


@pytest.fixture
def photos(dcn, monkeypatch):
    """Data for a run whose first snapshot validates best."""
    write_classes(Path("photos"), numbered(8, 3))
    shutil.copy(next(Path("photos").glob("*/*")), "query.png")
    scores = (dcn_meta.Score("accuracy", 1 / n, 0.1, 2, 0) for n in itertools.count(1))
    monkeypatch.setattr(trainer, "evaluate", lambda *_, **__: next(scores))


def test_the_lock_comes_before_any_read(dcn, tiny, monkeypatch):
    dcn(TRAIN, "--out run --stop-at 2")
    with RunFolder("run").lock(), monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "read", kill)
        assert "another process" in dcn.refuses("train --resume --out run")
        with pytest.raises(FileExistsError, match="another process"):
            dcn_meta.fit(dcn_meta.ProtoNet(torch.nn.Linear(2, 2)), Synthetic("blobs"), "run", resume=True)

    open_data = datasets.open_data

    def while_a_rival_tries(*arguments):
        with pytest.raises(FileExistsError, match="another process"), RunFolder("run").lock():
            pass
        return open_data(*arguments)

    monkeypatch.setattr(datasets, "open_data", while_a_rival_tries)
    dcn("train --resume --out run")
    assert RunFolder("run").snapshot_steps() == [2, 4, 6]


def test_a_run_that_appears_while_the_data_loads_is_kept(dcn, tiny, monkeypatch):
    dcn(TRAIN, "--out rival")
    open_data = datasets.open_data
    monkeypatch.setattr(datasets, "open_data", lambda *a: shutil.copytree("rival", "run") and open_data(*a))
    assert "already holds a run" in dcn.refuses(TRAIN, "--out run --seed 1")
    assert_same_run("rival", "run")


def test_a_kill_at_any_point_of_overwriting_leaves_the_old_run_or_the_new(dcn, tiny, monkeypatch):
    dcn(TRAIN, "--out old")
    dcn(TRAIN, "--out new --seed 1 --lr 0.1")
    states = []

    def copying_first(change):
        def watched(path, *arguments, **keywords):
            states.append(shutil.copytree("run", f"state{len(states)}"))
            return change(path, *arguments, **keywords)

        return watched

    shutil.copytree("old", "run")
    with monkeypatch.context() as patch, suppress(Killed):
        for name in ("unlink", "replace"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        patch.setattr(OuterStep, "__call__", kill)
        dcn(TRAIN, "--out run --seed 1 --lr 0.1 --overwrite")

    found = []
    for state in states:
        saved = SavedWeights(state)
        seed = saved.checkpoint.settings["seed"]
        assert saved.snapshot_steps() == [[2, 4, 6], []][seed]
        files = Path(state).glob("[!.]*.safetensors"), Path(state).glob("snapshots/*.safetensors")
        assert len({Checkpoint.read(path).settings["seed"] for path in itertools.chain(*files)}) <= 1
        dcn("train --resume --out", Path(state))
        found.append(("old", "new")[seed])
        assert_same_run(found[-1], state)
        assert history(found[-1]) == history(state)
    assert found[0] == "old"
    assert found.count("new") > 6


@pytest.mark.parametrize("checkpoint", [safetensors.torch.save({"weight": torch.ones(1)}), b"", None])
def test_another_tools_folder_is_never_overwritten(dcn, tiny, tmp_path, checkpoint):
    Path("run/tensorboard").mkdir(parents=True)
    Path("run/tensorboard/events.out.tfevents.1").write_text("theirs")
    if checkpoint is not None:
        Path("run/checkpoint.safetensors").write_bytes(checkpoint)
    before = contents(tmp_path)
    assert "holds no run of dcn-kernels" in dcn.refuses(TRAIN, "--out run --overwrite")
    assert contents(tmp_path) == before


def test_a_longer_run_compares_its_snapshots_on_the_same_tasks(dcn, tiny):
    dcn("train blobs --steps 10 --tasks 4 --snapshots 2 --set weights=best --out run")
    folder = RunFolder("run")
    folder.write_metrics({**r, "val_accuracy": 1.0} if "val_accuracy" in r else r for r in folder.read_metrics())
    shutil.copytree("run", "pruned")
    RunFolder("pruned").snapshot(10).unlink()
    for run in ("run", "pruned"):
        dcn("train --resume --steps 100 --out", run)
    source, scores = Synthetic("blobs").episodes("val", shots=5), {}
    for record in (record for record in folder.read_metrics() if "val_accuracy" in record):
        assert record["val_episodes"] == 40
        scores[record["step"]] = dcn_meta.evaluate(dcn_meta.load("run", snapshot=record["step"]), source, 40).mean
        assert record["val_accuracy"] == scores[record["step"]]
    assert list(scores) == [5, 10, 50, 100]
    assert folder.best_step(100) == RunFolder("pruned").best_step(100) == max(scores, key=scores.get)
    assert_same_run("run", "pruned")


def test_a_run_killed_before_its_first_save_gives_no_answers(dcn, photos, monkeypatch):
    with monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(OuterStep, "__call__", kill)
        dcn(PHOTOS, "--out run")
    for command in (PREDICT, "eval run"):
        assert "no trained weights" in dcn.refuses(command)
    dcn("train --resume --out run")
    assert dcn(PREDICT).out


@pytest.mark.parametrize(("lost", "message"), [("snapshots", "step-0000002"), ("metrics.jsonl", "metrics.jsonl")])
def test_other_weights_never_stand_in_for_the_best(dcn, photos, lost, message):
    dcn(PHOTOS, "--out run")
    last = dcn(PREDICT, "--snapshot last").out
    Path("run", lost).rename("elsewhere")
    line = dcn.refuses(PREDICT)
    assert all(part in line for part in (message, "missing", "--snapshot last"))
    assert dcn(PREDICT, "--snapshot last").out == last


def test_a_half_zeroed_snapshot_is_named(dcn, photos):
    dcn(PHOTOS, "--out run")
    path = RunFolder("run").snapshot(2)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert f"{path} is damaged" in dcn.refuses(PREDICT)


def test_whole_snapshots_stand_in_for_a_truncated_checkpoint(dcn, tiny, caplog):
    dcn(TRAIN, "--out run --stop-at 5")
    folder, expected = RunFolder("run"), dcn("eval run --episodes 5 --snapshot 4 --json").json
    folder.checkpoint.write_bytes(folder.checkpoint.read_bytes()[:1000])
    assert dcn("eval run --episodes 5 --json").json == expected
    assert dcn("eval run --episodes 5 --snapshot 2 --json").json["step"] == 2
    assert "snapshot of step 4" in caplog.text
    dcn("train --resume --out run")
    assert "new optimiser" in caplog.text
    assert (folder.read_checkpoint().step, [record["step"] for record in history("run")]) == (6, [1, 2, 3, 4, 5, 6])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoint.safetensors", "step-0000004.safetensors"])
def test_a_full_disk_names_the_file_and_the_run_goes_on_later(dcn, tiny, monkeypatch, name):
    dcn(TRAIN, "--out whole")
    dcn(TRAIN, "--out run --stop-at 2")
    usual = Path.open

    def full(path, mode="r", *arguments, **keywords):
        is_full = (path.name, mode) in ((name, "a"), (f"{name}.partial", "wb"))
        return usual(Path("/dev/full") if is_full else path, mode, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        line = dcn("train --resume --out run", status=1).err.splitlines()[-1]
    assert all(part in line for part in (f"Errno {errno.ENOSPC}", name))
    dcn("train --resume --out run")
    assert_same_run("whole", "run")


def test_moved_data_hints_at_the_option(dcn, photos):
    dcn(PHOTOS, "--out run --stop-at 2")
    shutil.move("photos", "moved")
    for command in ("eval run --episodes 2", "train --resume --out run"):
        assert "--data" in dcn.refuses(command)
        dcn(command, "--data moved")


def test_scoring_needs_no_training_class(dcn, photos):
    dcn(PHOTOS, "--out run")
    before, classes = dcn("eval run --episodes 9 --json").json, RunFolder("run").read_checkpoint().data["classes"]
    Path("photos", classes["train"][0]).rename("photos/renamed")
    assert dcn("eval run --episodes 9 --json").json == before
    Path("photos", classes["test"][0]).rename("photos/renamed too")
    assert repr(classes["test"][0]) in dcn.refuses("eval run")


def test_a_device_error_in_the_first_try_keeps_its_cause(dcn, tiny, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(TinyLearner, "meta_loss", fail)
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    assert dcn.refuses(TRAIN, "--out run").startswith("error: out of memory")
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    with pytest.raises(RuntimeError) as raised:
        dcn(TRAIN, "--out run")
    assert raised.value is error
    assert not Path("run").exists()

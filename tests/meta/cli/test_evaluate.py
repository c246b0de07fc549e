import shutil
from pathlib import Path

import pytest
import torch

import dcn_meta
from dcn_meta.data import Synthetic, TaskSet
from dcn_meta.training import trainer
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.saved import SavedRun
from support.images import numbered, write_classes

TRAIN = "train blobs --steps 8 --tasks 4 --snapshots 4 --set val_episodes=10 --lr 0.05"


def test_the_score_is_on_test_tasks_whatever_the_runs_seed(dcn):
    dcn(TRAIN, "--method proto --seed 7 --out run")
    result = dcn("eval run --episodes 30 --ways 3 --shots 2 --json").json
    score = dcn_meta.evaluate(dcn_meta.load("run"), Synthetic("blobs").episodes("test", ways=3, shots=2), 30)
    expected = {"metric": "accuracy", "mean": score.mean, "ci95": score.ci95, "episodes": 30, "non_finite": 0}
    assert result.items() >= {**expected, "ways": 3, "shots": 2, "on": "test", "transductive": False}.items()
    assert result["mean"] > 0.6
    assert dcn("eval run --episodes 1 --json").json["ci95"] is None


def test_tasks_that_are_not_finite_are_reported(dcn):
    dcn("train sinusoid --method maml --steps 1 --rates fixed --inner-steps 1 --inner-lr 1 --eval-steps 1 --out run")
    result = dcn("eval run --episodes 5 --inner-steps 50 --json")
    assert (result.json["mean"], result.json["episodes"], result.json["non_finite"]) == (None, 5, 5)
    assert "5 tasks" in result.err


def test_snapshots_can_be_scored(dcn, tiny):
    dcn(TRAIN, "--out run")
    best = max((r["val_accuracy"], r["step"]) for r in RunFolder("run").read_metrics() if "val_accuracy" in r)
    result = dcn("eval run --on val --episodes 10 --snapshot best --json").json
    assert (result["mean"], result["step"]) == best
    assert "it has [2, 4, 6, 8]" in dcn.refuses("eval run --snapshot 3")


def test_a_run_can_stand_for_its_best_snapshot(dcn, tiny, monkeypatch):
    scores = iter([0.5, 0.9, 0.7, 0.6])
    monkeypatch.setattr(trainer, "evaluate", lambda *_, **__: dcn_meta.Score("accuracy", next(scores), 0.1, 10, 0))
    assert "Step 4 validated best" in dcn(TRAIN, "--set weights=best --out run").out
    assert [dcn("eval run --episodes 1 --json", more).json["step"] for more in ("", "--snapshot last")] == [4, 8]
    assert dcn_meta.load("run").rate == dcn_meta.load("run", snapshot=4).rate != dcn_meta.load("run", snapshot=8).rate


def test_with_val_trains_on_more_classes_and_reuses_the_ensemble(dcn, tiny, monkeypatch):
    dcn(TRAIN, "--out run")
    chosen = dcn("eval run --ensemble --episodes 10 --json").json["ensemble"]
    splits, episodes = [], TaskSet.episodes
    monkeypatch.setattr(
        TaskSet, "episodes", lambda self, split, **k: splits.append(split) or episodes(self, split, **k)
    )
    dcn("train --with-val run --out more")
    assert "trainval" in splits
    assert "train" not in splits
    assert RunFolder("more").snapshot_steps() == sorted({*chosen, 8})
    result = dcn("eval more --ensemble --episodes 10 --json").json
    assert (result["ensemble"], result["with_val"]) == (chosen, True)
    members = dcn_meta.Ensemble(dcn_meta.load("more", snapshot=step) for step in chosen)
    assert result["mean"] == dcn_meta.evaluate(members, Synthetic("blobs").episodes("test", shots=5), 10).mean
    assert "trained on its validation" in dcn.refuses("eval more --on val")
    assert "another --out" in dcn.refuses("train --with-val run --out run --overwrite")


def test_a_folder_keeps_its_split_when_it_grows_and_moves(dcn):
    write_classes(Path("photos"), numbered(6, 3))
    dcn("train folder --data photos --ways 2 --size 16 --steps 1 --tasks 1 --out run")
    before = SavedRun("run", torch.device("cpu")).task_set.classes
    write_classes(Path("photos"), {f"new{n}": 3 for n in range(20)})
    assert SavedRun("run", torch.device("cpu")).task_set.classes == before
    shutil.move("photos", "moved")
    assert "photos" in dcn.refuses("eval run")
    assert dcn("eval run --data moved --episodes 2 --shots 2 --json").json["queries"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "not a run folder"),
        ("run --episodes 0", "--episodes"),
        ("run --ways 3", "--method proto"),
        ("run --on train", "test or val"),
        ("run --snapshot worst", "'best'"),
        ("run --backend fast", "fast"),
    ],
)
def test_bad_input_gives_one_line(dcn, arguments, message):
    dcn("train blobs --method maml --steps 1 --tasks 1 --out run")
    assert message in dcn.refuses("eval", arguments)


@pytest.mark.slow
def test_no_sinusoid_task_diverges_with_more_inner_steps_than_in_training(dcn):
    assert dcn("train", "sinusoid", "--steps", 300, "--out", "run").status == 0
    score = dcn("eval", "run", "--json").json
    assert (score["episodes"], score["inner_steps"], score["non_finite"]) == (15_000, 10, 0)
    assert score["mean"] < 2  # predicting zero scores 4.25

"""`dcn train --init`."""

import json
from pathlib import Path

import pytest
import torch

import dcn_meta
from support.images import write_classes

TRAIN = "train blobs --method maml --steps 2 --tasks 2 --set val_episodes=0"


@pytest.mark.parametrize("ways", [3, 5, 7])
def test_a_run_starts_from_the_weights_of_another(dcn, ways):
    dcn(f"{TRAIN} --out first")
    dcn(f"{TRAIN} --init first --ways {ways} --shots 2 --seed 1 --lr 1e-12 --out second")
    first, second = (dict(dcn_meta.load(run).named_parameters()) for run in ("first", "second"))
    for name, value in first.items():
        rows = min(len(value), len(second[name]))
        torch.testing.assert_close(second[name][:rows], value[:rows])
    assert json.loads(Path("second/settings.json").read_text())["init"] == str(Path("first").absolute())


def test_resuming_does_not_need_the_first_run(dcn):
    dcn(f"{TRAIN} --out first")
    dcn(f"{TRAIN} --init first --stop-at 1 --out second")
    Path("first").rename("moved")
    dcn("train --resume --out second")


def test_another_learner_is_refused(dcn):
    dcn(f"{TRAIN} --out first")
    assert (
        "first is a maml on the mlp network"
        in dcn("train blobs --method proto --init first --out second", status=1).err
    )
    assert not Path("second").exists()


def test_a_run_that_trained_on_the_test_classes_is_refused(dcn):
    for split in ("train", "val", "test"):
        write_classes(Path("photos", split), {f"{split}-{name}": 3 for name in "ab"})
    train = "train folder --data photos --size 16 --ways 2 --model conv4 --steps 1"
    dcn(f"{train} --out first")
    Path("photos/train/train-a").rename("photos/test/train-a")
    Path("photos/test/test-a").rename("photos/train/test-a")
    assert (
        "trained on the class 'train-a', which is now held out"
        in dcn(f"{train} --init first --out second", status=1).err
    )

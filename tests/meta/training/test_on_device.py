"""Whole runs of the command on the GPU, or else on the CPU. `make gpu-check` runs these."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

from dcn_meta.training.folder import RunFolder
from support.devices import DEVICE, GPU, full_precision  # noqa: F401
from support.runs import Command, assert_same_run

# A kernel, a merge or a capture that falls back says so with one of these.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning") if GPU else pytest.mark.slow

STEPS, EPISODES = (200, 5000) if GPU else (8, 20)
RUNS = {
    "sinusoid": "sinusoid --method dcn",
    "images": "folder --data classes --size 28 --method dcn --ways 2 --queries 1 --tasks 2",
}


@pytest.fixture
def dcn(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    random = np.random.default_rng(0)
    for label in range(8):
        (folder := tmp_path / "classes" / str(label)).mkdir(parents=True)
        pattern = random.integers(0, 200, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
        for index in range(4):
            pixels = pattern + random.integers(0, 56, pattern.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    return Command(capsys)


def train(dcn, name, *options):
    return dcn("train", RUNS[name], f"--steps {STEPS} --device {DEVICE}", *options)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_exactly_and_scores_as_on_the_reference(dcn, name):
    train(dcn, name, "--out whole")
    train(dcn, name, f"--out parts --stop-at {STEPS // 2}")
    dcn("train --out parts --resume")
    assert_same_run("whole", "parts")
    fused, plain = (
        dcn(f"eval whole --json --episodes {EPISODES} --device {DEVICE} --backend {backend}").json
        for backend in ("auto", "reference")
    )
    assert fused["non_finite"] == 0
    assert fused["mean"] == pytest.approx(plain["mean"], rel=1e-2)


@pytest.mark.parametrize("options", ["", "--bfloat16"])
@pytest.mark.parametrize("name", RUNS)
def test_training_follows_the_reference(dcn, name, options, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # torch's default
    losses = []
    for run, own in (("fused", options), ("plain", "--backend reference")):
        train(dcn, name, f"--out {run} --stop-at 8", own)
        losses.append([record["loss"] for record in RunFolder(run).read_metrics()])
    assert all(map(math.isfinite, losses[0]))
    assert losses[0] == pytest.approx(losses[1], rel=0.1, abs=0.02)

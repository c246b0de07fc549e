"""What a release wrote opens in every later one. The files in `released/` are never regenerated."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from dcn_meta.models import LearnerSpec, build_learner

RELEASED = Path(__file__).parent / "released"
TENSORS = json.loads((RELEASED / "format-1-tensors.json").read_text())


def test_a_run_scores_as_it_did_and_goes_on(dcn):
    shutil.copytree(RELEASED / "format-1", "run")
    assert dcn("eval", "run", "--episodes", 50, "--json").json["mean"] == pytest.approx(3.92601, rel=1e-3)
    assert dcn("eval", "run", "--episodes", 2, "--snapshot", "best", "--json").json["step"] == 30
    assert dcn("train", "--resume", "--out", "run").status == 0
    assert dcn("eval", "run", "--episodes", 2, "--json").json["step"] == 60


@pytest.mark.parametrize("model", TENSORS, ids=lambda model: "-".join(map(str, model["spec"][:3])))
def test_each_model_has_the_tensors_that_it_saved(model):
    method, network, shape, outputs = model["spec"]
    state = build_learner(LearnerSpec(method, network, tuple(shape), outputs, rates="log")).state_dict()
    layout = "\n".join(f"{name} {list(tensor.shape)}" for name, tensor in state.items())
    assert hashlib.sha256(layout.encode()).hexdigest()[:16] == model["layout"], "saved runs need a migration"

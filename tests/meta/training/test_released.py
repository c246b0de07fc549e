"""What a release wrote opens in every later one. The files in `released/` are never regenerated."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from dcn_meta.models import LearnerSpec, build_learner
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.recipes import resolve
from dcn_meta.training.settings import Settings
from dcn_meta.training.settings_file import read_values
from support.released import answers

RELEASED = Path(__file__).parent / "released"
TENSORS = json.loads((RELEASED / "format-1-tensors.json").read_text())
ANSWERS = json.loads((RELEASED / "format-1-answers.json").read_text())


def test_a_run_scores_as_it_did_and_goes_on(dcn):
    shutil.copytree(RELEASED / "format-1", "run")
    assert dcn("eval", "run", "--episodes", 50, "--json").json["mean"] == pytest.approx(3.92601, rel=1e-3)
    assert dcn("eval", "run", "--episodes", 2, "--snapshot", "best", "--json").json["step"] == 30
    assert dcn("train", "--resume", "--out", "run").status == 0
    assert dcn("eval", "run", "--episodes", 2, "--json").json["step"] == 60


def test_a_run_with_settings_of_format_2_scores_and_ends_as_it_did(dcn):
    shutil.copytree(RELEASED / "format-2", "run")
    assert dcn("eval run --episodes 50 --json").json["mean"] == pytest.approx(4.54833, rel=1e-3)
    dcn("train --config run/settings.json --out again --log-every 1")
    dcn("train --resume --out run")
    assert dcn("eval run --episodes 50 --json").json["mean"] == pytest.approx(4.70938, rel=1e-3)
    resumed, again = (json.loads(Path(run, "settings.json").read_text()) for run in ("run", "again"))
    assert resumed["learner"]["last_lr"] == 0.03
    assert again == resumed | {"log_every": 1}
    # After these steps the run meets a kink, and the side that it takes depends on the processor's rounding.
    losses = [record["loss"] for record in RunFolder("again").read_metrics()[:5]]
    assert losses == pytest.approx([1.46552, 4.52032, 1.75158, 1.87596, 1.13119], rel=1e-4)


@pytest.mark.parametrize("method", ["dcn", "maml", "proto"])
def test_a_settings_file_takes_nothing_from_a_later_recipe(method):
    path = RELEASED / "format-1/settings.json"
    changes = {"data.name": "omniglot", "learner.method": method, "learner.last_lr": None}
    groups = json.loads(path.read_text())
    written = {f"{group}.{name}": value for group in ("data", "learner") for name, value in groups[group].items()}
    expected, found = Settings.of(written | changes), resolve(read_values(path) | changes)
    assert (found.data, found.learner) == (expected.data, expected.learner)


@pytest.mark.parametrize("model", TENSORS, ids=lambda model: "-".join(map(str, model["spec"][:3])))
def test_each_model_has_the_tensors_that_it_saved(model):
    method, network, shape, outputs = model["spec"]
    state = build_learner(LearnerSpec(method, network, tuple(shape), outputs, rates="log")).state_dict()
    layout = "\n".join(f"{name} {list(tensor.shape)}" for name, tensor in state.items())
    assert hashlib.sha256(layout.encode()).hexdigest()[:16] == model["layout"], "saved runs need a migration"


@pytest.mark.parametrize("model", ANSWERS, ids=lambda model: "-".join(map(str, model["spec"][:3])))
def test_each_model_trains_and_answers_as_it_did(model):
    assert answers(*model["spec"]) == pytest.approx(model["answers"], rel=1e-8, abs=1e-9)

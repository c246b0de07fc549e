"""A new method takes its own file and one registration."""

import json
import re
from pathlib import Path

import pytest

import dcn_meta
from dcn_meta.models import METHODS
from support.run_fixtures import dcn  # noqa: F401

PAGE = Path(__file__).parents[3] / "docs" / "extending.md"


@pytest.fixture
def ridge(monkeypatch):
    """The manual's example."""
    namespace = {"__name__": __name__}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        exec(compile(example, str(PAGE), "exec", dont_inherit=True), namespace)
    monkeypatch.setitem(METHODS, "ridge", namespace["RidgeConfig"])
    return namespace["Ridge"]


def test_it_reaches_the_library_and_every_command(dcn, ridge):  # noqa: F811
    spec = dcn_meta.LearnerSpec("ridge", "sinusoid", (1,), 1, width=3)
    assert dcn_meta.build_learner(spec).features[0].out_features == 3

    dcn("train sinusoid --method ridge --set learner.width=8 --steps 6 --stop-at 3 --out run")
    dcn("train --resume --out run")
    stored = json.loads(Path("run/settings.json").read_text())
    assert stored["learner"] == {"method": "ridge", "network": "sinusoid", "width": 8}
    assert (stored["optimizer"]["lr"], stored["tasks"]) == (0.01, 25)  # its recipe, over the data set's
    assert dcn("eval run --episodes 5 --json").json.items() >= {"method": "ridge", "step": 6, "non_finite": 0}.items()
    assert type(dcn_meta.load("run")) is ridge
    assert "learner.width should be" in dcn.refuses("train sinusoid --method ridge --set learner.width=wide --out x")
    assert "matching, ridge" in dcn.refuses("train sinusoid --method lasso --out x")
    pytest.importorskip("matplotlib")
    assert "fits.png" in dcn("plot run").out

import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from dcn_meta.data import Sinusoid, Synthetic
from dcn_meta.training.saved import SavedRun

pytest.importorskip("matplotlib")

from dcn_meta.cli import figures


def test_a_runs_name_stays_text(dcn):
    run = Path(r"$\nonsense{$[red]")
    dcn("train spirals --steps 2 --tasks 2 --out", run)
    paths = dcn("plot", run).out.splitlines()
    assert paths == [str(run / "plots" / name) for name in ("curves.png", "boundaries.png")]
    assert all(len(Image.open(path).getcolors(2**24)) > 50 for path in paths)


def test_the_sinusoids_pictures_show_the_learner(dcn):
    dcn("train sinusoid --steps 2 --tasks 2 --out run")
    saved = SavedRun("run", torch.device("cpu"))
    drawn = dict(figures.figures(saved, seed=0))
    assert list(drawn) == ["curves", "fits", "choices"]
    assert list(drawn["curves"].axes[0].lines[0].get_ydata()) == [r["loss"] for r in saved.folder.read_metrics()]
    task = Sinusoid().episodes("test", shots=5).batch(1, 1)
    _, before, after, _ = drawn["fits"].axes[1].lines
    x, y = torch.as_tensor(after.get_xydata()).float().T
    torch.testing.assert_close(saved.learner()(task.support_x, task.support_y, x.view(1, -1, 1)).flatten(), y)
    assert (before.get_xydata() != after.get_xydata()).any()
    assert drawn["choices"].axes[0].images[0].get_array().sum(1).tolist() == pytest.approx([1] * 24)


def test_regions_lie_where_their_points_do():
    class RightHalf:
        def adapt(self, x, y):
            return None

        def predict(self, state, x):
            return torch.stack((-x[..., 0], x[..., 0]), -1)

    figure = figures.boundaries({"halves": RightHalf()}, Synthetic("blobs").episodes("test", ways=2).batch(0, 1))
    image = figure.axes[0].images[0].get_array()
    assert (image[0] == image[-1]).all()
    assert (image[0, 0] != image[0, -1]).any()


def test_without_matplotlib_the_extra_is_named(dcn, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "`plot` extra" in dcn.refuses("plot run")

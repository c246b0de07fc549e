"""The network and the recipe for tasks within one alphabet."""

import pytest
import torch
import torch.nn.functional as fn

from dcn_meta.models import LearnerSpec, build_learner
from dcn_meta.models.layers import CropToInk
from dcn_meta.training.recipes import resolve
from support.learners import random_episodes


def test_a_crop_does_not_depend_on_where_or_how_large_the_drawing_is():
    drawing = torch.zeros(1, 1, 16, 16)
    drawing[..., :, :4] = drawing[..., 12:, :] = 1
    small, large = fn.pad(drawing, (3, 45, 30, 10)), fn.pad(fn.interpolate(drawing, scale_factor=2), (20, 12, 4, 20))
    first, second = CropToInk(14).eval()(torch.cat((small, large)))
    assert first.max() > 0.9
    assert (first - second).abs().mean() < 0.02


def test_a_blank_page_or_a_single_dot_gives_finite_values():
    pages = torch.zeros(2, 1, 20, 20)
    pages[1, 0, 3, 4] = 1
    crops = CropToInk(8)(pages)
    assert crops.isfinite().all()
    assert (crops[0].any(), crops[1].any()) == (False, True)


def test_evaluation_compares_drawings_alike_in_every_pose():
    net, x = (
        build_learner(LearnerSpec("proto", "conv5", (1, 30, 30), 3)).net.double(),
        torch.rand(3, 1, 30, 30).double(),
    )
    assert net(x).shape == (3, 256)
    upright, posed = net.eval()(x), net(x.flip(2).rot90(1, (2, 3)))
    torch.testing.assert_close(upright.norm(dim=1), x.new_ones(3))
    torch.testing.assert_close(upright @ upright.T, posed @ posed.T)
    assert not torch.allclose(upright, posed)


def test_a_module_answers_as_the_learner_and_each_query_alone():
    spec = LearnerSpec("proto", "conv5", (1, 30, 40), 3)
    learner, (support_x, support_y, query_x, _) = build_learner(spec).double().eval(), random_episodes(spec)
    state = learner.adapt(support_x, support_y)
    torch.testing.assert_close(learner.module(state, 1)(query_x[1, :1]), learner.predict(state, query_x)[1, :1])


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, ("proto", "conv5", 56)),
        ({"learner.method": "dcn"}, ("dcn", "conv4", 28)),
        ({"learner.network": "conv6"}, ("dcn", "conv6", 28)),
        ({"recipe": "paper"}, ("dcn", "conv4", 28)),
    ],
)
def test_lake_takes_it_unless_another_is_asked_for(chosen, expected):
    settings = resolve({"data.name": "omniglot", "data.split": "lake", **chosen})
    assert (settings.learner.method, settings.learner.network, settings.data.resolution) == expected
    assert settings.data.with_val == (settings.learner.network == "conv5")

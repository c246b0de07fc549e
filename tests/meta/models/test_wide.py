"""The network that a folder of pixels trains by default."""

import numpy as np
import pytest
import torch
from PIL import Image

from dcn_meta import fit
from dcn_meta.data import ClassArrays, ImageFolder
from dcn_meta.models import LearnerSpec, build_learner, wide
from dcn_meta.training.recipes import resolve, steps_for
from support.images import write_classes
from support.learners import METHODS, random_episodes


@pytest.mark.parametrize("method", METHODS)
def test_a_module_answers_as_the_learner_and_each_query_alone(method):
    spec = LearnerSpec(method, "wide", (3, 16, 20), 3, classes=7)
    learner, (support_x, support_y, query_x, _) = build_learner(spec).double().eval(), random_episodes(spec)
    state = learner.adapt(support_x, support_y)
    torch.testing.assert_close(learner.module(state, 1)(query_x[1, :1]), learner.predict(state, query_x)[1, :1])


@pytest.mark.parametrize("method", ["dcn", "maml"])
def test_evaluation_replays_the_inner_loop(method):
    spec = LearnerSpec(method, "wide", (3, 16, 16), 3, classes=7)
    learner, (support_x, support_y, query_x, _) = build_learner(spec).eval(), random_episodes(spec)
    for _ in range(6):
        support_x, query_x = torch.rand(support_x.shape), torch.rand(query_x.shape)
        answers = learner(support_x, support_y, query_x)
        torch.testing.assert_close(answers, learner.predict(learner.adapt(support_x, support_y), query_x))
    assert learner.learner._replays.active


@pytest.mark.parametrize(("sides", "blocks"), [((32, 32), 4), ((84, 84), 5), ((224, 200), 7), ((16, 300), 4)])
def test_large_images_are_halved_first(sides, blocks):
    net = wide.embedding((3, *sides))
    assert len(net) - 1 == blocks
    assert net(torch.rand(2, 3, *sides)).shape == (2, wide.FEATURES)


def test_fit_trains_the_embedding_as_a_classifier_of_all_classes(tmp_path):
    labels = torch.arange(6).repeat(8)
    x = torch.randn(6, 3, 16, 16)[labels] + 0.3 * torch.randn(48, 3, 16, 16)
    data = ClassArrays(x, labels, classes={"train": list(range(6))})
    learner = build_learner(LearnerSpec("dcn", "wide", (3, 16, 16), 3, classes=6))
    fit(learner, data, tmp_path / "run", steps=15, tasks=4, ways=3, queries=1, val_episodes=0, progress=False)
    assert learner.classifier(learner.embedding(x)).argmax(1).equal(labels)


def test_the_classifier_can_tell_mirrored_classes_apart(tmp_path):
    ramp = np.tile(np.arange(60, 180, 5, dtype=np.uint8), (24, 1))
    write_classes(tmp_path, {"left": 4}, Image.fromarray(ramp[:, ::-1]).convert("RGB"))
    write_classes(tmp_path, {"right": 4}, Image.fromarray(ramp).convert("RGB"))
    source = ImageFolder(tmp_path, 24, augment=True, classes={"train": ["left", "right"]}).episodes("train", ways=2)
    x, classes = source.batch(5, 40).support_x, source.classes(5, 40)
    rises = x[..., 12:].mean((2, 3, 4)) > x[..., :12].mean((2, 3, 4))
    assert [rises[classes == each].unique().tolist() for each in range(source.class_count)] == [
        [False],
        [True],
        [True],
        [False],
    ]


def test_a_small_folder_takes_fewer_steps():
    settings = resolve({"data.name": "folder"})
    assert [steps_for(settings, images) for images in (300, 4000, 38_400)] == [200, 1000, settings.steps]


def test_each_of_eight_poses_is_a_class_of_its_own(tmp_path):
    corner = np.zeros((20, 20), np.uint8)
    corner[3:7, 11:15] = 255
    write_classes(tmp_path, {"a": 4, "b": 4}, Image.fromarray(corner).convert("RGB"))
    data = ImageFolder(tmp_path, 20, augment=True, rotate=True, classes={"train": ["a", "b"]})
    source = data.episodes("train", ways=2)
    x, classes = source.batch(0, 400).support_x, source.classes(0, 400)
    assert classes.unique().tolist() == list(range(source.class_count)) == list(range(16))
    means = torch.stack([x[classes == each].mean(0)[0] for each in range(8)])
    posed = torch.stack([image.rot90(turn) for image in (means[0], means[0].flip(1)) for turn in range(4)])
    assert sorted(torch.cdist(means.flatten(1), posed.flatten(1)).argmin(1).tolist()) == list(range(8))

import pytest
import torch
import torch.nn.functional as fn

from dcn_meta.data import Preprocess, Support
from dcn_meta.data.layouts import class_folders, split_folders
from dcn_meta.data.splits import default_splits
from dcn_meta.learners import ProtoNet
from dcn_meta.models import LearnerSpec, build_learner
from dcn_meta.prediction import Classifier, adaptation
from dcn_meta.prediction.known import Known
from dcn_meta.prediction.ridge import Ridge

FEATURES = Preprocess("backbone", backbone="unused")
SIZE = 128


def draw(centres, counts, spread=1.0):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return centres[labels] + spread * torch.randn(len(labels), SIZE), labels


def classifier(x, labels, learner=None, preprocess=FEATURES):
    return Classifier(Support(x, labels, [str(label) for label in labels.unique()]), preprocess, learner)


def learner_of(method, network="mlp", shape=(SIZE,)):
    return build_learner(LearnerSpec(method, network, shape, 2)).eval()


@pytest.mark.parametrize("method", [None, "dcn", "maml", "leo", "proto", "matching"])
def test_a_class_with_more_examples_is_not_favoured(method):
    """An unweighted loss gives the larger class nearly every query."""
    learner, shares = method and learner_of(method), []
    for _ in range(10):
        centres = 0.5 * torch.randn(2, SIZE) + 0.3
        probabilities, _ = classifier(*draw(centres, [2, 20]), learner)(draw(centres, [50, 50])[0])
        shares.append(probabilities.argmax(1).float().mean())
    assert torch.stack(shares).mean() == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("method", ["dcn", "lgm", "matching", "proto"])
def test_even_classes_get_the_learners_own_answer(method):
    learner, centres = learner_of(method), torch.randn(2, SIZE)
    (x, labels), (queries, _) = draw(centres, [3, 3]), draw(centres, [2, 2], 4.0)
    expected = learner(x[None], labels[None], queries[None])[0].softmax(-1)
    torch.testing.assert_close(classifier(x, labels, learner)(queries)[0], expected)


@pytest.mark.parametrize("method", ["proto", "maml"])
def test_no_pass_grows_with_the_support_set(method, monkeypatch, recwarn):
    learner, sizes = learner_of(method, "conv4", (3, 16, 16)), []
    x, labels = torch.randint(256, (150, 3, 16, 16), dtype=torch.uint8), torch.arange(150) // 75
    preprocess = Preprocess("photo", 16)
    monkeypatch.setattr(adaptation, "_MOST_PIXELS", 20 * 16 * 16)
    monkeypatch.setattr(Preprocess, "finish", lambda _, stored: sizes.append(len(stored)) or stored / 255)
    found = classifier(x, labels, learner, preprocess)(x[:4] / 255)[0]
    assert max(sizes) <= 32
    if isinstance(learner, ProtoNet):
        torch.testing.assert_close(found, learner(x[None] / 255, labels[None], x[None, :4] / 255)[0].softmax(-1))
    else:
        assert "at most 10 images a class" in str(recwarn.pop(UserWarning).message)


@pytest.mark.parametrize("shots", [3, 100])
def test_ridge_minimises_its_objective(shots):
    x, labels = draw(torch.randn(3, SIZE), [shots] * 3)
    ridge, unit = Ridge(x.double(), labels), fn.normalize(x.double())
    weight, bias = ((each / 12).requires_grad_() for each in (ridge.weight, ridge.bias))
    error = (unit @ weight + bias - (fn.one_hot(labels).double() - 1 / 3)).square().sum()
    loss = error + 0.05 * (unit - unit.mean(0)).square().sum() / 3 * weight.square().sum()
    assert max(grad.abs().max() for grad in torch.autograd.grad(loss, (weight, bias))) < 1e-9


@pytest.mark.parametrize("counts", [[1, 1], [2, 2], [5, 5, 5], [1, 30, 4]])
def test_members_are_known_and_strangers_are_not(counts):
    centres = torch.randn(len(counts), SIZE) + 1
    known = Known(*draw(centres, counts, 0.5))
    assert known(draw(centres, [50] * len(counts), 0.5)[0]).all()
    assert not known(torch.randn(200, SIZE)).any()


def test_examples_that_are_all_alike_leave_room_for_others():
    centres = torch.randn(2, SIZE)
    assert Known(*draw(centres, [4, 4], 0.0))(draw(centres, [20, 20], 0.3)[0]).all()


def test_identical_classes_are_equally_likely():
    probabilities, known = classifier(torch.ones(2, SIZE), torch.arange(2))(torch.ones(1, SIZE))
    assert (probabilities.tolist(), known.tolist()) == ([[0.5, 0.5]], [True])


@pytest.mark.slow
def test_held_out_grocery_classes_are_known_and_cifar_pictures_are_not(shared):
    """The rule's margin was chosen on the training classes of both."""
    pytest.importorskip("timm")
    preprocess = Preprocess.for_photos(backbone="resnet18.a1_in1k")
    grocery, (cifar, splits) = class_folders(shared / "data/grocery"), split_folders(shared / "data/cifar-fs")
    classes = [grocery[name] for name in default_splits(grocery, 5)["test"]]
    members = preprocess.read([files[n * len(files) // 8] for files in classes for n in range(8)]).view(16, 8, -1)
    strangers = preprocess.read([file for name in splits["test"] for file in cifar[name][:3]])
    shares = []
    for _ in range(200):
        task = members[torch.randperm(16)[:5]][:, torch.randperm(8)]
        known = Known(task[:, :5].flatten(0, 1), torch.arange(25) // 5)
        shares.append([known(x).float().mean() for x in (task[:, 5:].flatten(0, 1), strangers)])
    kept, let_in = torch.tensor(shares).mean(0)
    assert kept >= 0.9
    assert let_in <= 0.1

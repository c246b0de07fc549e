import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, TensorDataset

from dcn_meta.data import ClassArrays, RegressionArrays
from dcn_meta.data.reread import random_state
from support.episodes import same_episodes
from support.images import codes

LABELS = np.arange(100) % 25
X = np.stack((LABELS, np.arange(100)), 1).astype(np.float64)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, LABELS, strict=True)


def test_labels_name_the_classes_of_their_split():
    data = ClassArrays(X, LABELS)
    for split, names in data.classes.items():
        episodes = data.episodes(split).batch(0, 50)
        assert torch.equal(episodes.query_x[..., 0], episodes.support_x[..., 0].gather(1, episodes.query_y))
        assert set(episodes.query_x[..., 0].long().flatten().tolist()) == set(map(int, names))
    assert ClassArrays(X[::-1], LABELS[::-1]).classes == data.classes


@pytest.mark.parametrize(
    "make",
    [
        lambda: ClassArrays(X.tolist(), LABELS.tolist()),
        lambda: ClassArrays(torch.tensor(X, requires_grad=True), torch.tensor(LABELS)[:, None]),
        lambda: ClassArrays(X.astype(np.uint8), LABELS.astype(float)),
        lambda: ClassArrays(np.asfortranarray(X), LABELS.astype(str)),
        lambda: ClassArrays.from_dataset(TensorDataset(torch.tensor(X), torch.tensor(LABELS))),
        lambda: ClassArrays.from_dataset(Stream()),
    ],
)
def test_every_container_gives_the_same_episodes(make):
    assert same_episodes(*(data.episodes("train").batch(0, 5) for data in (make(), ClassArrays(X, LABELS))))


def test_a_dataset_of_pictures():
    pictures = [(Image.new("RGB", (6, 4), (n % 3, n, 0)), "abc"[n % 3]) for n in range(12)]
    data = ClassArrays.from_dataset(pictures, classes={"train": ["a", "c"]})
    x = data.episodes("train", ways=2).batch(0, 4).query_x
    assert x.shape == (4, 6, 3, 4, 6)
    assert codes(x)[0].unique().tolist() == [0, 2]


def test_a_regression_episode_is_one_task():
    data = RegressionArrays(X, X @ [[1, 0], [1, 2]], LABELS)
    assert [len(tasks) for tasks in data.tasks.values()] == [16, 4, 5]
    for split, tasks in data.tasks.items():
        episodes = data.episodes(split, shots=2).batch(0, 200)
        x, y = torch.cat((episodes.support_x, episodes.query_x), 1), torch.cat(episodes.tensors()[1::2], 1)
        assert torch.equal(y, x @ torch.tensor([[1.0, 0], [1, 2]]))
        assert (x[..., 1].sort().values == x[:, :1, 0] + torch.arange(0, 100, 25)).all()
        assert set(x[..., 0].long().flatten().tolist()) == set(map(int, tasks))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ClassArrays(X, LABELS[1:]), "labels has 99 entries, but x has 100"),
        (lambda: ClassArrays(np.where(X == 77, np.nan, X), LABELS), "NaN or infinite value in row 77"),
        (lambda: ClassArrays(X, LABELS + 0.5), r"labels\[0\] must be a whole number or a string, not 0.5"),
        (lambda: ClassArrays(X, np.eye(25)[LABELS]), r"labels\[0\] must be a whole number"),
        (lambda: ClassArrays([[1, 2], [3]], [0, 1]), "x must be a rectangular array"),
        (lambda: ClassArrays([], []), "not empty"),
        (lambda: ClassArrays(X, LABELS % 10), "found 10 classes, but need 15"),
        (lambda: ClassArrays(X, LABELS, {"train": [1, 2], "test": [2]}), "'2' is in both the train and the test"),
        (lambda: ClassArrays(X, LABELS, {"dev": [1]}), "not 'dev'"),
        (lambda: ClassArrays.from_dataset([]), "empty"),
        (lambda: ClassArrays.from_dataset([X[0]]), r"\(sample, label\) pair"),
        (lambda: ClassArrays.from_dataset([(X[0], 0), (X[0, :1], 0)]), r"item 1 .* \(1,\), but item 0"),
        (lambda: RegressionArrays(X, X[1:], LABELS), r"y must be \[100\]"),
        (lambda: RegressionArrays(X, X, LABELS).episodes("val", shots=3), "task '.*' has 4 samples, but .* needs 6"),
        (lambda: RegressionArrays(X, X, LABELS, {"train": [1]}).episodes("val"), "val split has no tasks"),
    ],
)
def test_bad_arrays_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class Noisy:
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return np.append(X[row], self.noise()), LABELS[row]


@pytest.mark.parametrize("noise", [lambda: torch.rand(()), np.random.rand, random.random])
def test_a_random_transform_varies_and_episodes_still_repeat(noise):
    source = ClassArrays.from_dataset(Noisy(noise)).episodes("train")
    state = random_state()
    episodes = source.batch(0, 30)
    assert random_state() == state
    assert torch.equal(episodes.query_x[..., :2], ClassArrays(X, LABELS).episodes("train").batch(0, 30).query_x)
    assert len(episodes.query_x[..., 2].unique()) > 4 * len(X)
    noise()
    assert same_episodes(source.batch(7, 2), episodes[7:9])


def test_a_transform_with_its_own_generator_varies():
    source = ClassArrays.from_dataset(Noisy(random.Random(0).random)).episodes("train")
    assert len(source.batch(0, 30).query_x[..., 2].unique()) > 4 * len(X)


def test_a_random_stream_warns_that_it_is_read_once():
    class RandomStream(IterableDataset):
        def __iter__(self):
            return zip(torch.rand(100, 2), LABELS, strict=True)

    with pytest.warns(UserWarning, match="applied once"):
        ClassArrays.from_dataset(RandomStream())

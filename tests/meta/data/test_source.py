import itertools
import math

import pytest
import torch

from dcn_meta.data import SYNTHETIC, ClassArrays, ImageFolder, Omniglot, RegressionArrays, Sinusoid, Synthetic, pool
from support.episodes import nearest_accuracy, same_episodes
from support.images import noise, save


@pytest.fixture(scope="module", params=["sinusoid", *SYNTHETIC, "classes", "regression", "photos", "omniglot"])
def data(request, tmp_path_factory):
    x = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    match request.param:
        case "sinusoid":
            return Sinusoid()
        case "classes":
            return ClassArrays(x, torch.arange(200) % 20)
        case "regression":
            return RegressionArrays(x, x.sum(1), torch.arange(200) % 20)
        case "photos":
            root = tmp_path_factory.mktemp("photos")
            for number in range(90):
                save(noise(number), root / f"c{number % 15}" / f"{number}.png")
            return ImageFolder(root, size=10, augment=True)
        case "omniglot":
            return Omniglot(request.getfixturevalue("shared") / "data/omniglot", shift=2, within_alphabet=True)
    return Synthetic(request.param)


def source_of(data, split="train", seed=0):
    return data.episodes(split, ways=4, shots=2, queries=3, seed=seed)


def test_shapes_and_types(data):
    source = source_of(data)
    episodes = source.batch(0, 7)
    ways = 4 if data.classification else 1
    assert (len(episodes), source.outputs, source.classification) == (7, ways, data.classification)
    for x, y, each in ((episodes.support_x, episodes.support_y, 2), (episodes.query_x, episodes.query_y, 3)):
        assert (x.shape, x.dtype) == ((7, ways * each, *data.input_shape), torch.float32)
        if data.classification:
            assert y.dtype == torch.int64
            assert y.sort().values.tolist() == [sorted(list(range(4)) * each)] * 7
        else:
            assert (y.shape, y.dtype) == ((7, each, 1), torch.float32)


def test_episode_i_depends_only_on_seed_split_and_i(data):
    state = torch.get_rng_state()
    whole = source_of(data).batch(100, 37)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    source = source_of(data)
    for start, count in ((30, 7), (0, 1), (3, 17), (36, 1)):
        assert same_episodes(source.batch(100 + start, count), whole[start : start + count])
    assert same_episodes(source.at(torch.tensor([136, 102]))[1], whole[2])
    assert same_episodes(source.batch(136, 1), whole[-1])
    others = [source_of(data, seed=1), source_of(data, "val"), source_of(data, "test"), source_of(data, "trainval")]
    batches = [whole, *(other.batch(100, 37) for other in others)]
    inputs = torch.cat([torch.cat((batch.support_x, batch.query_x), 1) for batch in batches])
    assert len(inputs.flatten(1).unique(dim=0)) == 5 * 37


def test_ranks_share_out_the_episodes_across_blocks(data):
    source = source_of(data)
    for rank in range(2):
        stream = enumerate(source.stream(3, start=12 + 3 * rank, stride=6))
        for step, episodes in itertools.islice(stream, 0, 131, 13):
            assert same_episodes(episodes, source.batch(12 + 6 * step + 3 * rank, 3))
    assert same_episodes(next(itertools.islice(source.stream(5), 2, None)), source.batch(10, 5))


def test_drawing_reads_nothing_back_from_the_device(data):
    """Meta tensors have no values, so any synchronisation would raise."""
    source = source_of(data)
    moved = source.to("meta")
    assert moved.resident
    for episodes in (moved.at(torch.arange(2, device="meta")), next(moved.stream(2))):
        assert [(t.device.type, t.shape) for t in episodes.tensors()] == [
            ("meta", t.shape) for t in source.batch(0, 2).tensors()
        ]


def test_data_that_does_not_fit_stays_on_the_host(data, monkeypatch):
    monkeypatch.setattr(pool, "fits", lambda size, device: False)
    moved = source_of(data).to("meta")
    assert moved.resident == isinstance(data, Sinusoid | Synthetic)
    assert all(tensor.is_meta for tensor in moved.batch(0, 2).tensors())


def test_moving_the_data_keeps_the_episodes(data):
    source = source_of(data, "val")
    assert same_episodes(source.to("cpu:0").batch(5, 9), source.batch(5, 9))  # an indexed device forces the copy


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("fits", [True, False])
def test_a_gpu_draws_the_same_episodes(data, fits, monkeypatch):
    monkeypatch.setattr(pool, "fits", lambda size, device: fits)
    source = source_of(data)
    episodes = source.to("cuda").batch(5, 9)
    assert episodes.query_x.is_cuda
    torch.testing.assert_close(episodes.to("cpu").tensors(), source.batch(5, 9).tensors(), atol=1e-4, rtol=0)


def test_query_order_says_nothing_of_labels(data):
    if data.classification:
        labels = source_of(data, "test").batch(0, 600).query_y
        assert (torch.nn.functional.one_hot(labels).float().mean(0) - 0.25).abs().max() < 0.075


def test_sinusoids_follow_the_protocol():
    source = Sinusoid().episodes("test", shots=10)
    episodes = source.batch(0, 4000)
    x, y = torch.cat((episodes.support_x, episodes.query_x), 1), torch.cat((episodes.support_y, episodes.query_y), 1)
    basis = torch.cat((x.sin(), x.cos()), -1).double()
    fit = torch.linalg.lstsq(basis, y.double()).solution
    assert (basis @ fit - y).abs().max() < 1e-5
    a, b = fit[..., 0].unbind(1)
    for values, low, high in ((a.hypot(b), 0.1, 5), (b.atan2(a), 0, math.pi), (x.flatten().double(), -5, 5)):
        even = torch.linspace(low, high, len(values))
        assert (values.sort().values - even).abs().max() < 0.03 * (high - low)
        assert low - 1e-5 <= values.min() < values.max() <= high + 1e-5
    torch.testing.assert_close(source.curves(3, 2, episodes.query_x[4, :, 0])[1], episodes.query_y[4, :, 0])


@pytest.mark.parametrize("figure", SYNTHETIC)
def test_synthetic_labels_follow_from_the_support_set_alone(figure):
    episodes = Synthetic(figure).episodes("test", shots=40, queries=5).batch(0, 200)
    assert nearest_accuracy(episodes) > 0.9
    strangers = type(episodes)(*episodes[1:].tensors()[:2], *episodes[:-1].tensors()[2:])
    assert nearest_accuracy(strangers) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.episodes("dev"), "split must be one of train, val, test, trainval"),
        (lambda data: data.episodes("val", ways=1), "ways .* at least 2"),
        (lambda data: data.episodes("val", shots=0), "shots .* at least 1"),
        (lambda data: data.episodes("val", queries=2.5), "queries must be a whole number"),
        (lambda data: data.episodes("val").batch(-1, 2), "start"),
        (lambda data: data.episodes("val").stream(0), "count"),
        (lambda data: data.episodes("val").at(torch.ones(2)), "int64"),
        (lambda data: Synthetic("moons"), "blobs, lines, spirals, circles"),
    ],
)
def test_settings_that_cannot_work_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(Synthetic("blobs"))

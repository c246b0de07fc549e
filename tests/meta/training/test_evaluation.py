import math
import statistics

import pytest
import torch
from torch import nn

import dcn_meta
from dcn_meta.data import ClassArrays, Sinusoid, Synthetic
from dcn_meta.training import evaluation
from dcn_meta.training.ensemble import choose_members
from dcn_meta.training.evaluation import Score, task_scores
from dcn_meta.training.world import pick_device
from support.devices import OnMPS
from support.runs import TinyLearner


class Constant(dcn_meta.Learner):
    def __init__(self, *values):
        super().__init__()
        self.values = torch.tensor(values)

    def adapt(self, support_x, support_y):
        return None

    def predict(self, state, query_x):
        return self.values.expand(*query_x.shape[:2], -1)


def test_the_interval_is_over_tasks():
    source = Sinusoid().episodes("test", shots=5)
    errors = source.batch(0, 50).query_y.square().mean((1, 2)).tolist()
    for tasks in (None, 1, 7):
        score = dcn_meta.evaluate(Constant(0.0), source, 50, tasks=tasks)
        assert (score.metric, score.episodes, score.non_finite) == ("mse", 50, 0)
        assert score.mean == pytest.approx(statistics.mean(errors))
        assert score.ci95 == pytest.approx(1.96 * statistics.stdev(errors) / math.sqrt(50))


def test_a_task_that_is_not_finite_is_counted_and_never_dropped():
    output = torch.tensor([[[1.0, 0.0]], [[math.nan, 0.0]], [[math.inf, 0.0]], [[1.0, 0.0]]])
    accuracy = Score.of(task_scores(output, torch.zeros(4, 1, dtype=torch.long)), True)
    assert (accuracy.mean, accuracy.episodes, accuracy.non_finite) == (0.5, 4, 2)
    error = Score.of(task_scores(output, torch.zeros(4, 1, 2)), False)
    assert (error.mean, error.non_finite) == (math.inf, 2)
    assert "2 of them not finite" in str(error)


def test_evaluation_leaves_the_learner_as_it_was():
    learner = TinyLearner(dcn_meta.LearnerSpec("proto", "mlp", (2,), 5))
    learner.net[2].eval()
    before = {name: value.clone() for name, value in learner.state_dict().items()}
    dcn_meta.evaluate(learner, Synthetic("blobs").episodes("test"), 4)
    torch.testing.assert_close(learner.state_dict(), before, rtol=0, atol=0)
    assert (learner.training, learner.net[1].training, learner.net[2].training) == (True, True, False)


def test_an_ensemble_averages_probabilities_or_outputs():
    members, x = [Constant(0.0, 4.0), Constant(1.0, 0.0)], torch.zeros(1, 1, 1)
    expected = sum(member.values.softmax(0) for member in members) / 2
    torch.testing.assert_close(dcn_meta.Ensemble(members)(x, x, x)[0, 0].exp(), expected)
    assert dcn_meta.Ensemble(members, classification=False)(x, x, x).flatten().tolist() == [0.5, 2]


@pytest.mark.parametrize(
    ("offsets", "members"),
    [
        ((-2.5, math.nan, 2, 3, 50), [2, 0]),  # two errors cancel, and the last weights are bad
        ((0, 0.01, 0.02), [2]),  # the best is ahead by less than chance
        ((2, math.nan), [0]),
    ],
)
def test_a_member_joins_only_if_it_gains_more_than_chance(offsets, members):
    source = Sinusoid().episodes("val", shots=5)
    centre = float(source.batch(0, 200).query_y.mean())
    assert choose_members([Constant(centre + offset) for offset in offsets], source, 200) == members


def test_apples_gpu_can_be_chosen_and_is_never_asked_for_float64(monkeypatch):
    learner, on_mps = Constant(0.5, 1.0), Constant(0.5, 1.0)
    on_mps.values = on_mps.values.as_subclass(OnMPS)
    source = Synthetic("blobs").episodes("test", ways=2)
    assert dcn_meta.evaluate(on_mps, source, 4) == dcn_meta.evaluate(learner, source, 4)
    assert choose_members([on_mps], source, 4) == [0]

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ValueError, match="no device mps"):
        pick_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert pick_device("mps").type == "mps"


def test_off_the_cpu_evaluation_takes_large_batches_and_is_replayed():
    """The source only says that it is on a GPU, so what replays is the CPU's recording."""
    images = torch.randint(256, (10, 1, 28, 28), dtype=torch.uint8)
    data = ClassArrays(images, torch.arange(5).repeat(2), {"train": (), "val": (), "test": range(5)})
    source = data.episodes("test", queries=1)
    learner = dcn_meta.MAML(nn.Sequential(nn.AvgPool2d(7), nn.Flatten(), nn.Linear(16, 5)))

    class Elsewhere:
        device = torch.device("cuda")

        def __getattr__(self, name):
            return getattr(source, name)

    outputs = [output for output, _ in evaluation.answers(learner, Elsewhere(), range(8 * 133), None)]
    assert [len(output) for output in outputs] == [133] * 8
    assert learner._replays.active
    expected = [output for output, _ in evaluation.answers(learner, source, range(8 * 133), 4 * 133)]
    torch.testing.assert_close(torch.cat(outputs), torch.cat(expected))

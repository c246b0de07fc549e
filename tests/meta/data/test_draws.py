import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dcn_meta.data.draws import Draws, mix


def draws(count):
    return Draws.of(0, "train", torch.arange(count))


def test_mix_is_splitmix64():
    def splitmix(z):
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    assert splitmix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # the generator's first output from seed 0
    words = [0, 1, -1, 2**63 - 1, -(2**63), *torch.randint(-(2**63), 2**63 - 1, (50,)).tolist()]
    assert [word % 2**64 for word in mix(torch.tensor(words)).tolist()] == [splitmix(word % 2**64) for word in words]


def test_the_bits_never_change():
    """Saved runs resume, and are scored, on the episodes that these bits give."""
    assert Draws.of(7, "test", torch.tensor([0, 2**40])).integers("classes", 1000, 3).tolist() == [
        [560, 453, 809],
        [104, 388, 667],
    ]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(k=st.integers(1, 70), spare=st.sampled_from([0, 1, 3, 40, 10**12]))
def test_distinct_is_a_fisher_yates_shuffle(k, spare):
    high, step = k + spare, torch.arange(k)
    targets = draws(20).integers("x", high - step, k) + step
    for row, result in zip(targets.tolist(), draws(20).distinct("x", high, k).tolist(), strict=True):
        cards = {}
        for place, target in enumerate(row):
            cards[place], cards[target] = cards.get(target, target), cards.get(place, place)
        assert result == [cards[place] for place in range(k)]


def test_distinct_is_uniform_over_ordered_choices():
    counts = (draws(60_000).distinct("x", 5, 3) * torch.tensor([25, 5, 1])).sum(1).unique(return_counts=True)[1]
    assert len(counts) == 60
    assert ((counts - 1000) ** 2 / 1000).sum() < 98  # chi-square with 59 degrees of freedom, at 0.1%


def test_streams_positions_and_episodes_are_uncorrelated():
    a, b = draws(40_001).uniform("a", 0, 1, 2), draws(40_001).normal("b", 2)
    columns = torch.cat((a[1:], a[:-1], b[1:]), 1).T
    assert (torch.corrcoef(columns) - torch.eye(6)).abs().max() < 0.02
    assert [a.mean(), a.var(), b.mean(), b.var()] == pytest.approx([0.5, 1 / 12, 0, 1], abs=0.015)

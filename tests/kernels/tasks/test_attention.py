"""The attention that `dk.tasks.run` finds written out, and the lookalikes that it leaves."""

import math

import pytest
import torch
import torch.nn.functional as fn
from torch import nn

import dcn_kernels as dk
from dcn_kernels.backends import cpu
from support.networks import Custom, assert_runs_as_a_loop, task_by_task, task_values

pytestmark = pytest.mark.skipif(bool(cpu.unavailable()), reason="the C++ extension is not built")

LENGTH = 17
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
SLOPE = torch.linspace(-1, 1, LENGTH, dtype=torch.float64)


def network(run):
    """`run` gets the queries, keys and values of two heads."""

    def forward(m, x):
        return run(*m.project(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4))

    return Custom(forward, project=nn.Linear(3, 12)).double()


def uses_the_kernel(run, monkeypatch):
    net, ops, launch = network(run), [], cpu.launch
    monkeypatch.setattr(cpu, "launch", lambda call: (ops.append(call.op), launch(call)))
    assert_runs_as_a_loop(net, LENGTH, 3)
    return "attention" in ops


def as_in_gpt(q, k, v):
    scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
    scores = scores.masked_fill(FUTURE[None, None], float("-inf"))
    return (fn.dropout(fn.softmax(scores, dim=-1), 0.0) @ v).transpose(1, 2).contiguous().view(len(q), LENGTH, -1)


def masked_in_place(q, k, v):
    scores = torch.matmul(q, k.mT) / 3
    scores.masked_fill_((k[..., 0] > 0)[:, :, None] & FUTURE, -torch.inf)
    return torch.matmul(fn.softmax(scores + SLOPE, -1, dtype=q.dtype).to(q.dtype), v)


def with_its_weights(q, k, v):
    weights = (q @ k.mT).softmax(3)
    return weights @ v + weights[..., :2]


def mask_changed_afterwards(q, k, v):
    mask = SLOPE.clone()
    weights = (q @ k.mT + mask).softmax(-1)
    mask.zero_()
    return weights @ v


def array_changed_afterwards(q, k, v):
    array = SLOPE.numpy().copy()
    scores = q @ k.mT + torch.from_numpy(array)
    array[:] = 0
    return torch.softmax(x=scores * 1, axis=-1) @ v + scores.softmax(-1) @ v


def scores_changed_afterwards(q, k, v):
    scores = q @ k.mT
    weights = (2 * scores).softmax(-1)
    scores.masked_fill_(FUTURE, -torch.inf)
    return weights @ v + scores.softmax(-1) @ v


@pytest.mark.parametrize(
    "run",
    [
        lambda q, k, v: ((q * 0.5) @ k.mT).softmax(dim=-1) @ v,
        lambda q, k, v: torch.bmm(torch.softmax(q[:, 0].bmm(k[:, 1].mT) + SLOPE, 2), v[:, 0, :, :1]),
        lambda q, k, v: fn.dropout((q @ k[:, :, 1:].mT).softmax(-1), 0.5, training=False) @ v[:, :, 1:],
        lambda q, k, v: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
        lambda q, k, v: torch.einsum("... a b, ... c b -> ... a c", (q @ k.mT).softmax(-1), v.mT),
        as_in_gpt,
        masked_in_place,
        with_its_weights,
        scores_changed_afterwards,
    ],
)
def test_attention_written_out_is_one_kernel(run, monkeypatch, together):
    assert uses_the_kernel(run, monkeypatch)


@pytest.mark.parametrize(
    "run",
    [
        lambda q, k, v: q @ k.mT @ v,
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1) * 2 @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1) @ v[:, :1],
        lambda q, k, v: ((q @ k.mT + SLOPE) * 2).softmax(-1) @ v,
        lambda q, k, v: torch.add(q @ k.mT, SLOPE, alpha=2).softmax(-1) @ v,
        lambda q, k, v: torch.div(2, (q @ k.mT).exp() + 1).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT + v[..., :1].mT).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).masked_fill(FUTURE, -3.0).softmax(-1) @ v,
        lambda q, k, v: fn.dropout((q @ k.mT).softmax(-1), 1.0) @ v + v,
        lambda q, k, v: torch.einsum("bhji,bhjd->bhid", (q @ k.mT).softmax(-1), v),
        lambda q, k, v: torch.einsum("bhij,bhjd->bhdi", (q @ k.mT).softmax(-1), v),
        lambda q, k, v: torch.einsum("bhii,bhid->bhid", (q @ k.mT).softmax(-1), v),
        mask_changed_afterwards,
        array_changed_afterwards,
    ],
)
def test_a_lookalike_is_left_to_torch(run, monkeypatch, together):
    assert not uses_the_kernel(run, monkeypatch)


def test_a_query_that_sees_no_key_gives_nan_as_in_torch():
    net = network(lambda q, k, v: (q @ k.mT).masked_fill(~FUTURE, -torch.inf).softmax(-1) @ v)
    x, values = torch.randn(2, 1, LENGTH, 3, dtype=torch.float64), task_values(net, 2)
    actual = dk.tasks.run(net, values, x)
    assert actual[..., -1, :].isnan().all()
    torch.testing.assert_close(actual, task_by_task(net, values, x), equal_nan=True)

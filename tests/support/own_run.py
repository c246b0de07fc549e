"""A user's own module and script. Its arguments are a folder, then JSON keywords for each call of `fit`."""

import json
import os
import signal
import sys

import torch
from torch import nn

import dcn_meta

SETTINGS = {"steps": 8, "tasks": 4, "shots": 4, "snapshots": 4, "val_episodes": 3, "lr": 0.01, "device": "cpu"}


class Net(nn.Module):
    """With a norm, dropout, a bare parameter and a mask of infinities."""

    def __init__(self, width=6):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(1, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Parameter(torch.randn(width, 1) / width)
        self.register_buffer("mask", torch.tensor([-torch.inf] + [0.0] * (width - 1)))

    def forward(self, x):
        return (self.body(x) * self.mask.exp()) @ self.head


def learner(seed=0, width=6):
    torch.manual_seed(seed)
    return dcn_meta.MAML(Net(width), steps=2, lr=0.01)


def fit(out, own=None, **keywords):
    return dcn_meta.fit(own or learner(), dcn_meta.data.Sinusoid(), out, **SETTINGS | keywords)


def _kill_in_call(own, last):
    calls, meta_loss = iter(range(last - 1)), own.meta_loss

    def counted(*batch):
        if next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return meta_loss(*batch)

    own.meta_loss = counted


if __name__ == "__main__":
    own = learner(seed=int(os.environ.get("RANK", 0)))  # ranks that start apart
    for keywords in map(json.loads, sys.argv[2:]):
        if last := keywords.pop("kill_in_call", None):
            _kill_in_call(own, last)
        fit(sys.argv[1], own, **keywords)

"""Running the `dcn` command in tests, and a learner that trains in no time."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass

import torch
from torch import nn

from dcn_meta import cli
from dcn_meta.learners import Learner
from dcn_meta.training.folder import RunFolder


class TinyLearner(Learner):
    """Kernel regression or voting, with dropout, running moments, a rate, and tied, frozen and unused parameters."""

    any_ways = True

    def __init__(self, spec):
        super().__init__()
        self.outputs = spec.outputs
        self.net = nn.Sequential(nn.Linear(spec.input_shape[0], 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 3))
        self.tied = self.net[0]
        self.unused = nn.Parameter(torch.ones(2))
        self.frozen = nn.Parameter(torch.ones(()), requires_grad=False)
        self.rate = nn.Parameter(torch.ones(()))

    def _embed(self, x):
        return self.net(x.flatten(0, 1)).unflatten(0, x.shape[:2])

    def adapt(self, support_x, support_y):
        real = support_y.is_floating_point()
        return self._embed(support_x), support_y if real else nn.functional.one_hot(support_y, self.outputs).float()

    def predict(self, state, query_x):
        keys, values = state
        return self.rate * self.frozen * (self._embed(query_x) @ keys.mT).softmax(-1) @ values

    def rate_parameters(self):
        return [self.rate]


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


class Command:
    """Calls `dcn` in this process. A string is split into words; other arguments are one word each."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments, status=0):
        words = [word for item in arguments for word in (item.split() if isinstance(item, str) else [str(item)])]
        self._capsys.readouterr()
        result = Result(cli.run(words), *self._capsys.readouterr())
        assert status is None or result.status == status, result.err
        return result

    def refuses(self, *arguments):
        """The one line that the command fails with."""
        result = self(*arguments, status=None)
        assert result.status in (1, 2)
        assert not result.out
        (line,) = result.err.splitlines()
        return line


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def history(run):
    """The run's metrics, without their times."""
    return [{**record, "seconds": None} for record in RunFolder(run).read_metrics()]


def assert_same_run(first, second, **tolerances):
    """Equal weights, buffers and optimiser state, bit for bit unless tolerances are given."""
    a, b = (RunFolder(path).read_checkpoint() for path in (first, second))
    assert a.step == b.step
    torch.testing.assert_close(
        (a.learner, a.optimizer), (b.learner, b.optimizer), **tolerances or {"rtol": 0, "atol": 0}
    )


def python(*arguments):
    """Another interpreter that finds what this one finds, and uses no network but loopback."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo")),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

"""Networks written as users write them, and plain PyTorch to compare their task-batched forms with."""

import torch
import torch.nn.functional as fn
from torch import nn

import dcn_kernels as dk


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=2, dilation=2, groups=2)
        self.norm1, self.norm2 = nn.BatchNorm2d(outputs), nn.GroupNorm(2, outputs)
        self.skip = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        y += self.skip(x)
        return self.relu(y)


class Residual(nn.Module):
    """For 2x8x8 images. It has frozen, tied and unused parameters, and a layer that is called twice."""

    def __init__(self, ways=3):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
        self.blocks = nn.ModuleList([Block(4, 4, 1), Block(4, 6, 2)])
        self.last = nn.Conv2d(6, 3, 1)
        self.project, self.norm = nn.Linear(12, 7), nn.BatchNorm1d(7)
        self.twice, self.tied, self.layer_norm = nn.Linear(7, 7), nn.Linear(7, 7), nn.LayerNorm(7)
        self.head, self.spare = nn.Linear(7, ways), nn.Linear(2, 2)
        self.unused = nn.Parameter(torch.ones(2))
        self.tied.weight = self.twice.weight
        self.blocks[0].conv1.requires_grad_(False)
        self.project.bias.requires_grad_(False)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        x = self.norm(self.project(self.last(x).view(x.size(0), -1)))
        x = self.twice(self.twice(x).tanh())
        return self.head(self.layer_norm(x + self.tied(fn.gelu(x))))


class Custom(nn.Module):
    """The given layers, with `run(self, x)` as the forward."""

    def __init__(self, run, **members):
        super().__init__()
        self.run = run
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.run(self, x)


def episodes(*shape, tasks=2, ways=3, dtype=torch.float64):
    """Support inputs and labels, then query inputs and labels."""
    return [
        part
        for count in (6, 4)
        for part in (torch.randn(tasks, count, *shape, dtype=dtype), torch.randint(ways, (tasks, count)))
    ]


def task_values(net, tasks):
    """For each trainable parameter, a different value in every task."""
    return {
        name: (p.detach() + 0.3 * torch.randn(tasks, *p.shape, dtype=p.dtype)).requires_grad_()
        for name, p in net.named_parameters()
        if p.requires_grad
    }


def task_by_task(net, values, x):
    """`net` on each task of `x` `[T, N, ...]` in turn, with that task's values."""

    def tensors(task):
        return {name: each[task] for name, each in values.items()} | {n: b.clone() for n, b in net.named_buffers()}

    return torch.stack([torch.func.functional_call(net, tensors(t), each.clone()) for t, each in enumerate(x)])


def assert_runs_as_a_loop(net, *shape, x=None):
    """`dk.tasks.run` against `task_by_task`, on three tasks of four samples unless `x` is given."""
    x = torch.randn(3, 4, *shape, dtype=torch.float64) if x is None else x
    values = task_values(net.double(), len(x))
    expected = task_by_task(net, values, x)
    assert_same_to_second_order(dk.tasks.run(net, values, x), expected, [*values.values(), *[x] * x.requires_grad])


def assert_same_to_second_order(actual, expected, inputs):
    """Compare two outputs, the gradients of a function of them, and the gradients of a function of those."""

    def gradients(scalar):
        return torch.autograd.grad(scalar, inputs, create_graph=True, materialize_grads=True)

    def orders(y):
        first = gradients((y * torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)).sin().sum())
        return y, first, gradients(sum(g.square().sum() for g in first).log())

    torch.testing.assert_close(orders(actual), orders(expected), rtol=1e-9, atol=1e-9)

"""What a learner means: a loop over tasks on the user's own module, in ordinary torch."""

import copy

import torch
import torch.nn.functional as fn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from dcn_meta import MAML


def default_loss(output, target):
    return fn.mse_loss(output, target) if target.is_floating_point() else fn.cross_entropy(output, target)


def task_of(x, task):
    return {key: value[task] for key, value in x.items()} if isinstance(x, dict) else x if x is None else x[task]


def call(net, weights, x):
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return functional_call(net, weights, (), x) if isinstance(x, dict) else functional_call(net, weights, x.clone())


def descend(net, x, y, steps, lr, loss=default_loss, names=None):
    """One task's weights after each step."""
    weights = {name: p for name, p in net.named_parameters() if (name in names if names else p.requires_grad)}
    for _ in range(steps):
        value = loss(call(net, weights, x), y)
        grads = torch.autograd.grad(value, list(weights.values()), create_graph=True, materialize_grads=True)
        weights = {name: w - lr * g for (name, w), g in zip(weights.items(), grads, strict=True)}
        yield weights


def plain_loss(net, batch, steps, lr, loss=default_loss, names=None):
    losses = []
    for task in range(len(next(iter(batch[0].values())) if isinstance(batch[0], dict) else batch[0])):
        x, y, queries, targets = (task_of(part, task) for part in batch)
        *_, weights = descend(net, x, y, steps, lr, loss, names)
        losses.append(loss(call(net, weights, queries), targets))
    return torch.stack(losses).mean()


def with_gradients(loss, net):
    return loss, torch.autograd.grad(loss, [p for p in net.parameters() if p.requires_grad], materialize_grads=True)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


def assert_equals_the_loop(net, batch, steps=2, lr=0.05, plain_net=None, **options):
    """Second-order MAML in float64. `plain_net` stands in for `net` in the loop, if torch cannot differentiate that."""
    buffers = copy.deepcopy(dict(net.double().named_buffers()))
    actual = with_gradients(MAML(net, steps, lr, transductive=True, **options).meta_loss(*batch), net)
    net.load_state_dict(buffers, strict=False)
    plain = plain_loss(plain_net or net, batch, steps, lr, options.get("loss", default_loss))
    assert_close(actual, with_gradients(plain, plain_net or net))
    assert any(grad.any() for grad in actual[1])

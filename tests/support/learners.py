"""Small learners and episodes for the tests of every method."""

from itertools import islice

import torch

from dcn_meta.models import NETWORKS, LearnerSpec, build_learner

METHODS = tuple(NETWORKS)
INNER_LOOP = ("dcn", "maml", "leo")
METRIC = ("lgm", "proto", "matching")
WAYS = 3
_IMAGES = {"dcn": (1, 8, 12), "leo": (1, 8, 12), "lgm": (3, 20, 36)}


def small_spec(method, network="conv4", shape=None, **settings):
    shape = shape or ((2,) if network == "mlp" else _IMAGES.get(method, (1, 16, 32)))
    return LearnerSpec(method, network, shape, WAYS, **{"inner_lr": 0.1, **settings})


def jittered(spec):
    """A float64 learner moved off its starting point, whose zeros and ones could hide a fault."""
    learner = build_learner(spec).double()
    with torch.no_grad():
        for tensor in (*learner.parameters(), *learner.buffers()):
            tensor.add_(torch.rand(tensor.shape), alpha=0.01)
    return learner


def random_episodes(spec, tasks=2, shots=WAYS + 1, queries=3, dtype=torch.float64):
    """Support inputs and labels, then the queries'. Every class is in every support set, unevenly."""
    support_y = torch.stack([torch.randperm(shots) % spec.outputs for _ in range(tasks)])
    support_x, query_x = (torch.rand(tasks, count, *spec.input_shape, dtype=dtype) for count in (shots, queries))
    return support_x, support_y, query_x, torch.randint(spec.outputs, (tasks, queries))


def trained_accuracy(spec, data, steps, shots):
    """The accuracy in evaluation mode on test tasks, after training for `steps` steps."""
    learner = build_learner(spec)
    optimizer = torch.optim.Adam(learner.parameters(), 5e-3)
    for episodes in islice(data.episodes("train", shots=shots, queries=shots).stream(6), steps):
        optimizer.zero_grad()
        learner.meta_loss(*episodes.tensors()).backward()
        optimizer.step()
    *inputs, targets = data.episodes("test", shots=shots, queries=4).batch(0, 20).tensors()
    return (learner.eval()(*inputs).argmax(2) == targets).float().mean()

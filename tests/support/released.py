"""What a learner computes from given weights: the measure by which a later version is held to a released one."""

import torch

from dcn_meta.models import LearnerSpec, build_learner


def answers(method, network, shape, outputs):
    """Two training losses, their gradients' projections, and then some answers in evaluation, in float64."""
    torch.manual_seed(0)
    shape = (3, 20, 20) if network == "densenet" else tuple(shape)
    spec = LearnerSpec(method, network, shape, outputs, inner_steps=2, inner_lr=0.003, inner_decay=0.1, rates="log")
    learner = build_learner(spec).double()

    def pattern(shape, phase):
        return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) ** 2 * 0.37 + phase).sin().view(shape)

    state = learner.state_dict()
    for index, tensor in enumerate(state.values()):
        if tensor.is_floating_point():
            tensor += 0.01 * pattern(tensor.shape, index)
    x, queries = pattern((2, 5, *shape), 1), pattern((2, 5, *shape), 2)
    y = torch.arange(5).repeat(2, 1) if outputs > 1 else x.cos()
    found = []
    for seed in range(2):
        torch.manual_seed(seed)
        loss = learner.meta_loss(x, y, queries, y)
        grads = torch.autograd.grad(loss, list(learner.parameters()), materialize_grads=True)
        found += [loss.item(), sum((grad * pattern(grad.shape, 3)).sum() for grad in grads).item()]
    return found + learner.eval()(x, y, queries)[1, 3:].flatten()[:4].tolist()

import copy

import pytest
import torch
from torch import nn

from dcn_meta.training.optimizer import FlatAdam
from dcn_meta.training.settings import OptimizerSettings


@pytest.mark.parametrize(("amsgrad", "decoupled"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("clamp", "clip_norm"), [(None, None), (0.5, None), (None, 2.0), (0.5, 2.0), (None, 1e3)])
def test_equals_torchs_adam_and_clipping(amsgrad, decoupled, clamp, clip_norm):
    ours = {
        "rate": nn.Parameter(torch.randn(3)),
        "filter": nn.Parameter(torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)),
        "scalar": nn.Parameter(torch.randn(())),
    }
    theirs = copy.deepcopy(ours)
    settings = OptimizerSettings(0.01, 0.1, amsgrad, 0.8, 0.7, 1e-6, 0.05, clamp, clip_norm, decoupled)
    flat = FlatAdam(ours, [ours["rate"]], settings)
    groups = [{"params": [theirs["filter"], theirs["scalar"]], "weight_decay": 0.05}, {"params": [theirs["rate"]]}]
    adam = torch.optim.Adam(groups, betas=(0.8, 0.7), eps=1e-6, amsgrad=amsgrad, decoupled_weight_decay=decoupled)
    views = dict(zip(flat.parameters, flat.layout.views(flat.gradient), strict=True))
    for step in range(1, 8):
        for name, parameter in theirs.items():
            parameter.grad = torch.randn(parameter.shape) * 4 / step**2
            views[ours[name]].copy_(parameter.grad)
        if clamp:
            nn.utils.clip_grad_value_(theirs.values(), clamp)
        if clip_norm:
            nn.utils.clip_grad_norm_(theirs.values(), clip_norm)
        flat.lr.fill_(0.1 / step)
        adam.param_groups[0]["lr"], adam.param_groups[1]["lr"] = 0.1 / step, 0.01 / step
        flat.step()
        adam.step()
        torch.testing.assert_close(ours, theirs)
    assert ours["filter"].is_contiguous(memory_format=torch.channels_last)


def test_a_zero_gradient_stays_finite():
    weight = nn.Parameter(torch.ones(3))
    FlatAdam({"weight": weight}, [], OptimizerSettings(clip_norm=1.0)).step()
    assert weight.tolist() == [1, 1, 1]


def test_a_parameter_that_moves_is_still_trained_and_all_are_released():
    first, second = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(2))
    flat = FlatAdam({"first": first, "second": second}, [], OptimizerSettings(lr=0.5))
    first.data = first.detach() * 2  # as an RNN's `flatten_parameters` does on a GPU
    flat.gradient.fill_(1)
    flat.step()
    flat.release()
    assert [*first.tolist(), *second.tolist()] == pytest.approx([1.5] * 3 + [0.5] * 2)
    assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()


def test_parameters_that_one_buffer_cannot_hold_are_refused():
    parameters = {"single": nn.Parameter(torch.ones(1)), "double": nn.Parameter(torch.ones(1).double())}
    with pytest.raises(ValueError, match=r"one dtype, not torch\.float32 and torch\.float64"):
        FlatAdam(parameters, [], OptimizerSettings())

"""A learner holds the user's own module: its modes, its changes, its copies and its errors."""

import copy
import io
import pickle
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as fn
from torch import nn

import dcn_kernels as dk
from dcn_meta import DCN, MAML, ProtoNet
from support.networks import Custom, Residual, episodes
from support.plain_loop import assert_close, assert_equals_the_loop, plain_loss, with_gradients

IMAGE = (2, 8, 8)


def gradients(loss, net):
    return with_gradients(loss, net)[1]


def learner_for(method):
    if method == "maml":
        return MAML(Residual(), lr=0.05, rates="log")
    return DCN(dk.nn.to_dcn(Residual(), ["blocks.*.conv2", "last", "project"]), lr=0.05, rates="log")


both = pytest.mark.parametrize("method", ["maml", "dcn"])


def test_the_reference_backend():
    with dk.use_backend("reference"):
        assert_equals_the_loop(Residual(), episodes(*IMAGE, tasks=3))


def test_any_loss():
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]).double(), label_smoothing=0.1)
    assert_equals_the_loop(Residual(), episodes(*IMAGE), loss=weighted)


def test_four_conv_network_with_view(together):
    def block(channels):
        return nn.Conv2d(channels, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)

    features = nn.Sequential(*block(1), *block(4), *block(4), *block(4))
    net = Custom(lambda m, x: m.head(m.features(x).view(len(x), -1)), features=features, head=nn.Linear(16, 3))
    assert_equals_the_loop(net, episodes(1, 32, 32), lr=0.01)


@both
def test_tasks_and_queries_are_answered_alone(method):
    learner, (support_x, support_y, query_x, _) = learner_for(method).double().eval(), episodes(*IMAGE)
    with torch.inference_mode():
        together = learner(support_x, support_y, query_x)
        assert_close(learner(support_x[1:], support_y[1:], query_x[1:, 2:3]), together[1:, 2:3])


def test_the_learner_uses_the_users_module_and_leaves_it_as_it_was():
    net, batch = Residual(), episodes(*IMAGE, dtype=torch.float32)
    before, parameters = [dict(vars(module)) for module in net.modules()], list(map(id, net.parameters()))
    learner = MAML(net)
    learner.meta_loss(*batch).backward()
    state = copy.deepcopy(net.state_dict())
    learner.eval()(*batch[:3])
    assert learner.net is net
    assert [dict(vars(module)) for module in net.modules()] == before
    assert list(map(id, net.parameters())) == parameters
    assert_close(net.state_dict(), state)


@both
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.RMSprop])
def test_trains_in_the_users_loop(method, optimizer):
    learner, (support_x, support_y, query_x, query_y) = learner_for(method), episodes(*IMAGE, dtype=torch.float32)
    optimizer, losses = optimizer(learner.parameters(), 3e-3), []
    for _ in range(8):
        optimizer.zero_grad()
        output = learner.predict(learner.adapt(support_x, support_y), query_x)
        loss = fn.multi_margin_loss(output.flatten(0, 1), query_y.flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]


def reloaded(learner, method):
    file, other = io.BytesIO(), learner_for(method).double()
    torch.save(learner.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return other


@both
@pytest.mark.parametrize("route", ["deepcopy", "pickle", "state_dict"])
def test_copies_are_equal_and_separate(method, route):
    learner, batch = learner_for(method), episodes(*IMAGE)
    learner.meta_loss(*episodes(*IMAGE, dtype=torch.float32))
    learner.double()
    if route == "state_dict":
        other = reloaded(learner, method)
    else:
        other = copy.deepcopy(learner) if route == "deepcopy" else pickle.loads(pickle.dumps(learner))
    assert set(other.parameters()).isdisjoint(learner.parameters())
    assert other.net.tied.weight is other.net.twice.weight
    assert sum(isinstance(module, dk.nn.Decoder) for module in other.modules()) == (method == "dcn")
    assert_close(*(gradients(each.meta_loss(*batch), each) for each in (other, learner)))
    assert_close(*(each.eval()(*batch[:3]) for each in (other, learner)))


def is_random(learner):
    batch = episodes(4)[:3]
    return not torch.equal(learner(*batch), learner(*batch))


def with_dropout():
    return nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 3)).double()


HOLDERS = {"net": MAML, "embedding": lambda net: MAML(nn.Linear(3, 3).double(), embedding=net), "proto": ProtoNet}
every_holder = pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)


@every_holder
def test_dropout_follows_the_learners_mode(make):
    learner = make(net := with_dropout())
    assert [is_random(learner.train(mode)) for mode in (True, False, True)] == [True, False, True]
    net.eval()  # as before using it alone
    assert not is_random(learner)
    assert is_random(learner.train())


@every_holder
@pytest.mark.parametrize("when", ["the network, before", "the layer, before", "the layer, after"])
def test_a_dropout_put_in_evaluation_mode_stays_off(make, when):
    net = with_dropout()
    if "before" in when:
        (net if "network" in when else net[1]).eval()
    learner = make(net)
    net[1].eval()
    assert not any(is_random(learner.train(mode)) for mode in (True, False, True))
    net.train()
    assert is_random(learner.eval().train())


def test_changes_made_after_the_learner_take_effect():
    net = Custom(lambda m, x: m.head(m.body(x).tanh()) * m.scale, body=nn.Linear(4, 5), head=nn.Linear(5, 4), scale=1)
    learner, batch = MAML(net.double(), 1, 0.01), episodes(4)
    learner.adapt(*batch[:2])
    net.head, net.scale, learner.lr, learner.steps = nn.Sequential(nn.Linear(5, 3)).double(), 2, 0.1, 3
    net.body.bias.requires_grad_(False)
    expected = plain_loss(net, batch, 3, 0.1)
    assert_close(with_gradients(learner.meta_loss(*batch), net), with_gradients(expected, net))
    assert_close(learner.eval().meta_loss(*batch), expected)


def test_changes_that_cannot_take_effect_raise():
    learner = MAML(nn.Sequential(nn.Linear(4, 3)).double(), rates="log")
    for name in ("decay", "clip", "rates", "adapted", "optimizer"):
        with pytest.raises(AttributeError, match="make a new one"):
            setattr(learner, name, 0.5)
    learner.net.append(nn.Linear(3, 3).double())
    with pytest.raises(ValueError, match=r"learned for other tensors.*'1\.bias'"):
        learner.meta_loss(*episodes(4))


def test_a_parameter_unfrozen_afterwards_is_trained_but_not_adapted():
    net, batch = nn.Sequential(nn.Linear(4, 5).requires_grad_(False), nn.Linear(5, 3)).double(), episodes(4)
    learner = MAML(net, 2, 0.1)
    net.requires_grad_()
    expected = plain_loss(net, batch, 2, 0.1, names=["1.weight", "1.bias"])
    assert_close(with_gradients(learner.meta_loss(*batch), net), with_gradients(expected, net))


def test_the_first_call_draws_what_later_calls_draw():
    net = Custom(lambda m, x: m.layer(fn.dropout(x)) * random.random(), layer=nn.Linear(4, 3)).double()
    learner, batch, losses = MAML(net, 3), episodes(4), []
    for _ in range(2):
        torch.manual_seed(1)
        random.seed(1)
        losses.append(learner.meta_loss(*batch))
    assert torch.equal(*losses)


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (1, lambda y: y + 3, "labels must be from 0 to 2"),
        (3, lambda y: y - 1, "labels must be from 0 to 2"),
        (1, lambda y: torch.full_like(y, -100), "labels must be from 0 to 2"),
        (1, lambda y: y[..., None], "integer targets are class labels"),
        (1, lambda y: y.double(), "class labels must be integers"),
        (1, lambda y: y[:, :2], "support_y must start with"),
        (0, lambda x: x[0], "query_x has 2 tasks, but the support set has 6"),
        (0, lambda x: x[:, :0], "support_x must be"),
        (0, lambda x: [x[0], x[1, :0]], r"support_x\[1\] must be"),
        (2, lambda x: x[:1], "query_x has 1 tasks"),
    ],
)
def test_bad_episodes(position, change, message):
    batch = episodes(4)
    batch[position] = change(batch[position])
    with pytest.raises(ValueError, match=message):
        MAML(nn.Sequential(nn.Linear(4, 3)).double()).meta_loss(*batch)


def test_the_default_loss_needs_one_tensor():
    with pytest.raises(TypeError, match="not tuple and Tensor; give the learner a `loss`"):
        MAML(Custom(lambda m, x: (m.layer(x), x), layer=nn.Linear(4, 3)).double()).meta_loss(*episodes(4))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_modules_that_cannot_be_adapted():
    with pytest.raises(ValueError, match=r"layer '0'.*run the network once"):
        MAML(nn.Sequential(nn.LazyLinear(3)))
    if hasattr(torch.jit, "script"):  # torch 2.16 has none
        with pytest.raises(ValueError, match="TorchScript"):
            MAML(torch.jit.script(nn.Linear(2, 2)))
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        MAML(torch.relu)


def test_each_learner_names_what_its_network_lacks():
    with pytest.raises(ValueError, match="to_dcn"):
        DCN(Residual())
    with pytest.raises(ValueError, match=r"'last' is a DCN layer"):
        MAML(dk.nn.to_dcn(Residual(), "last"))
    with pytest.raises(ValueError, match="must share one"):
        DCN(nn.Sequential(*(dk.nn.to_dcn(nn.Sequential(nn.Linear(4, 4)), "0") for _ in range(2))))


@pytest.mark.parametrize("rates", ["fixed", "learned", "log"])
def test_a_tensor_can_have_a_rate_of_its_own(rates):
    net, x, y = nn.Sequential(nn.Linear(3, 1)), torch.randn(2, 4, 3), torch.randn(2, 4, 1)
    usual = MAML(net, lr=0.1).adapt(x, y).values
    own = MAML(net, lr=0.1, own_lr={"0.bias": 0.3}, rates=rates).adapt(x, y).values
    torch.testing.assert_close(own["0.weight"], usual["0.weight"])
    torch.testing.assert_close(own["0.bias"] - net[0].bias, 3 * (usual["0.bias"] - net[0].bias))
    with pytest.raises(ValueError, match="'bias', which is not adapted"):
        MAML(net, own_lr={"bias": 0.3})


@every_holder
def test_a_part_of_an_evaluating_network_can_be_set_to_train(make):
    learner = make(net := with_dropout().eval())
    net[1].train()
    assert [is_random(learner.train(mode)) for mode in (True, False, True)] == [True, False, True]


def test_a_loss_whose_weights_are_its_own():
    def loss(output, target, weights):
        return fn.cross_entropy(output, target, weights)

    assert_equals_the_loop(nn.Linear(4, 3), episodes(4), loss=partial(loss, weights=torch.rand(3).double()))

"""MAML and DCN on networks that users write."""

import copy
import io
import pickle
import random

import pytest
import torch
import torch.nn.functional as fn
from torch import nn
from torch.utils.checkpoint import checkpoint

import dcn_kernels as dk
from dcn_meta import DCN, MAML
from support.networks import Custom, Residual, episodes

IMAGE = (2, 8, 8)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


def gradients(loss, net):
    return torch.autograd.grad(loss, [p for p in net.parameters() if p.requires_grad], materialize_grads=True)


def higher_loss(net, batch, steps, lr, loss=fn.cross_entropy):
    higher = pytest.importorskip("higher")
    losses = []
    for support_x, support_y, query_x, query_y in zip(*batch, strict=True):
        optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr)
        with higher.innerloop_ctx(net, optimizer, copy_initial_weights=False) as (fast, inner):
            for _ in range(steps):
                inner.step(loss(fast(support_x.clone()), support_y))
            losses.append(loss(fast(query_x.clone()), query_y))
    return torch.stack(losses).mean()


def assert_equals_higher(net, batch, steps=2, lr=0.05, **options):
    ours = MAML(net, steps, lr, transductive=True, **options).meta_loss(*batch)
    our_gradients = gradients(ours, net)
    theirs = higher_loss(net, batch, steps, lr, **options)
    assert_close((ours, our_gradients), (theirs, gradients(theirs, net)))


def learner_for(method):
    if method == "maml":
        return MAML(Residual(), lr=0.05, rates="log")
    return DCN(dk.nn.to_dcn(Residual(), ["blocks.*.conv2", "last", "project"]), lr=0.05, rates="log")


both = pytest.mark.parametrize("method", ["maml", "dcn"])


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_meta_gradient_of_a_residual_network_equals_highers(backend):
    with dk.use_backend(backend):
        assert_equals_higher(Residual().double(), episodes(*IMAGE, tasks=3))


def test_any_loss():
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]).double(), label_smoothing=0.1)
    assert_equals_higher(Residual().double(), episodes(*IMAGE), loss=weighted)


def test_four_conv_network_with_view():
    def block(channels):
        return nn.Conv2d(channels, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)

    features = nn.Sequential(*block(1), *block(4), *block(4), *block(4))
    net = Custom(lambda m, x: m.head(m.features(x).view(len(x), -1)), features=features, head=nn.Linear(16, 3))
    assert_equals_higher(net.double(), episodes(1, 32, 32), lr=0.01)


def test_a_forward_that_writes_to_its_input():
    net, batch = Custom(lambda m, x: m.layer(x.mul_(2)), layer=nn.Linear(4, 3)).double(), episodes(4)
    before = copy.deepcopy(batch)
    assert_equals_higher(net, batch)
    assert_close(batch, before)


def test_resnet18():
    net = pytest.importorskip("torchvision").models.resnet18(num_classes=3).double()
    net.layer3.requires_grad_(False)
    net.layer4.requires_grad_(False)
    assert_equals_higher(net, episodes(3, 36, 36), steps=1, lr=1e-4)


def test_support_moments_are_the_running_moments_of_one_batch():
    net, (support_x, support_y, query_x, _) = Residual().double(), episodes(*IMAGE)
    learner = MAML(net, lr=0.05).eval()
    state = learner.adapt(support_x, support_y)
    for task, output in enumerate(learner.predict(state, query_x)):
        alone = copy.deepcopy(net)
        alone.load_state_dict({name: value[task] for name, value in state.values.items()}, strict=False)
        alone.tied.weight.data.copy_(state.values["twice.weight"][task])

        def record(norm, inputs):
            if norm.training:
                norm.running_var, norm.running_mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), 1, False)

        for module in alone.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.momentum = 0.0
                module.register_forward_pre_hook(record)
        with torch.no_grad():
            alone(support_x[task])
            assert_close(output, alone.eval()(query_x[task]))


@both
def test_tasks_and_queries_are_answered_alone(method):
    learner, (support_x, support_y, query_x, _) = learner_for(method).double().eval(), episodes(*IMAGE)
    with torch.inference_mode():
        together = learner(support_x, support_y, query_x)
        assert_close(learner(support_x[1:], support_y[1:], query_x[1:, 2:3]), together[1:, 2:3])


def test_the_users_module_is_unchanged_and_shares_its_parameters():
    net, batch = Residual(), episodes(*IMAGE, dtype=torch.float32)
    text, before = repr(net), copy.deepcopy(net.state_dict())
    learner = MAML(net)
    learner.meta_loss(*batch).backward()
    learner.eval()(*batch[:3])
    assert repr(net) == text
    assert all(module.training and not module._forward_hooks for module in net.modules())
    assert_close(net.state_dict(), before)
    assert_close(learner.net.state_dict(), before)
    assert [(name, id(p)) for name, p in learner.net.named_parameters()] == [
        (name, id(p)) for name, p in net.named_parameters()
    ]
    learner.double()
    assert net(batch[0][0].double()).dtype == torch.float64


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


def test_dropout_follows_the_learners_mode():
    net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 3)).double().eval()
    learner, batch = MAML(net), episodes(4)[:3]
    assert not torch.equal(learner(*batch), learner(*batch))
    assert torch.equal(learner.eval()(*batch), learner(*batch))


def test_the_first_call_draws_what_later_calls_draw():
    def run(m, x):
        m.calls += 1
        return m.layer(fn.dropout(x)) * random.random()

    net, batch, outputs = Custom(run, layer=nn.Linear(4, 3)).double(), episodes(4)[:3], []
    net.register_buffer("calls", torch.tensor(0))
    learner = MAML(net)
    for _ in range(2):
        torch.manual_seed(1)
        random.seed(1)
        outputs.append(learner(*batch))
    assert torch.equal(*outputs)
    assert net.calls == 4


def sequence_first(m, x):
    return m.layer(x.transpose(0, 1)).mean(0)


@pytest.mark.parametrize(
    ("run", "shape", "message"),
    [
        (lambda m, x: m.layer(x) * m.scale, (4,), "parameter 'scale' is used directly"),
        (lambda m, x: fn.linear(x, m.layer.weight), (4,), "parameter 'layer.weight' is used directly"),
        (lambda m, x: m.layer(x) + m.layer.bias.data, (4,), "parameter 'layer.bias' is used directly"),
        (lambda m, x: m.layer(x) @ torch.cat([m.layer.weight], 1), (4,), "parameter 'layer.weight' is used directly"),
        (sequence_first, (5, 4), "layer 'layer'.*keep the samples first"),
        (sequence_first, (6, 4), "layer 'layer'.*keep the samples first"),
        (sequence_first, (12, 4), "layer 'layer'.*keep the samples first"),
        (lambda m, x: m.layer(x - x.mean(0)), (4,), "depends on the others.*input of layer 'layer'"),
        (lambda m, x: m.layer(x / x.abs().max().item()), (4,), "depends on the others"),
        (lambda m, x: m.layer(x).cumsum(0), (4,), "depends on the others.*output of the network"),
        (lambda m, x: checkpoint(m.layer, x, use_reentrant=False), (4,), "layer 'layer'.*checkpointing"),
    ],
)
def test_a_forward_that_would_be_wrong_is_refused(run, shape, message):
    net = Custom(run, layer=nn.Linear(4, 3), scale=nn.Parameter(torch.ones(3))).double()
    learner, batch = MAML(net), episodes(*shape)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{message}.*`embedding`"):
            learner.meta_loss(*batch)


def test_mixing_behind_zero_weights_is_refused():
    net = Custom(lambda m, x: m.layer(x - x.mean(0)), layer=nn.Linear(4, 3)).double()
    nn.init.zeros_(net.layer.weight)
    with pytest.raises(ValueError, match="depends on the others"):
        MAML(net).meta_loss(*episodes(4))


def test_a_branch_for_evaluation_is_checked_too():
    net = Custom(lambda m, x: m.layer(x) if m.training else x @ m.layer.weight.T, layer=nn.Linear(4, 3)).double()
    learner, batch = MAML(net), episodes(4)
    learner.meta_loss(*batch)
    with pytest.raises(ValueError, match=r"'layer\.weight' is used directly"):
        learner.eval().meta_loss(*batch)


def test_the_ways_out_work():
    def run(m, x):
        weight = m.layer.weight
        x = x.to(weight).type_as(weight) + weight.new_zeros(weight.shape[1], device=weight.device)
        return m.layer(m.act(x)) * m.scale

    net = Custom(run, layer=nn.Linear(4, 3), act=nn.PReLU(), scale=nn.Parameter(torch.ones(3), False)).double()
    net.act.requires_grad_(False)
    embedding = nn.Sequential(nn.PReLU()).double()
    MAML(net, embedding=embedding).meta_loss(*episodes(4)).backward()
    assert embedding[0].weight.grad.abs() > 0


def test_token_inputs_through_a_frozen_table():
    net = nn.Sequential(nn.Embedding(9, 2).requires_grad_(False), nn.Flatten(), nn.Linear(8, 3)).double()
    _, support_y, _, query_y = episodes(4)
    assert_equals_higher(net, [torch.randint(9, (2, 6, 4)), support_y, torch.randint(9, (2, 4, 4)), query_y])


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (1, lambda y: y + 3, "labels must be from 0 to 2"),
        (3, lambda y: y - 1, "labels must be from 0 to 2"),
        (1, lambda y: torch.full_like(y, -100), "labels must be from 0 to 2"),
        (1, lambda y: y[..., None], "integer targets are class labels"),
        (1, lambda y: y.double(), "class labels must be integers"),
        (1, lambda y: y[:, :2], "support_y must start with"),
        (0, lambda x: x[0], "support_x must be"),
        (0, lambda x: x[..., :3], "layer '0'.*of 4 inputs"),
        (2, lambda x: x[..., :3], "of 4 inputs"),
        (2, lambda x: x[:1], "query_x has 1 tasks"),
    ],
)
def test_bad_episodes(position, change, message):
    batch = episodes(4)
    batch[position] = change(batch[position])
    with pytest.raises(ValueError, match=message):
        MAML(nn.Sequential(nn.Linear(4, 3)).double()).meta_loss(*batch)


def test_a_network_must_return_one_tensor():
    with pytest.raises(ValueError, match="gave a tuple"):
        MAML(Custom(lambda m, x: (m.layer(x), x), layer=nn.Linear(4, 3)).double()).meta_loss(*episodes(4))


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

"""The inner loop's options, against ordinary torch."""

import copy

import pytest
import torch
import torch.nn.functional as fn
from torch import nn

import dcn_kernels as dk
from dcn_meta import DCN, LEO, MAML
from dcn_meta.learners import SGD, Adam
from dcn_meta.learners.inner_loop import InnerLoopLearner
from support.networks import Custom, episodes
from support.plain_loop import assert_close, call, descend, plain_loss, with_gradients


def network():
    body = nn.Sequential(nn.Linear(4, 5), nn.Tanh())
    return Custom(lambda m, x: m.head(m.body(x)), body=body, head=nn.Linear(5, 3)).double()


def assert_same(learner, batch, expected):
    assert_close(with_gradients(learner.meta_loss(*batch), learner), with_gradients(expected, learner))


def loop(learner, batch, update, inner=lambda output, y, weights: fn.cross_entropy(output, y)):
    """`update(step, index, w, g)` gives a tensor's next value."""
    losses = []
    for x, y, queries, targets in zip(*batch, strict=True):
        weights = dict(learner.net.named_parameters())
        for step in range(learner.steps):
            loss = inner(call(learner.net, weights, x), y, weights)
            grads = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {name: update(step, i, w, grads[i]) for i, (name, w) in enumerate(weights.items())}
        losses.append(fn.cross_entropy(call(learner.net, weights, queries), targets))
    return torch.stack(losses).mean()


@pytest.mark.parametrize(
    ("adapted", "names"),
    [
        (["head.*"], ["head.weight", "head.bias"]),
        ("body", ["body.0.weight", "body.0.bias"]),
        (["*.bias", "head.weight"], ["body.0.bias", "head.weight", "head.bias"]),
    ],
)
def test_only_the_named_tensors_are_adapted_and_all_are_trained(adapted, names):
    learner, batch = MAML(network(), 2, 0.1, adapted=adapted), episodes(4)
    assert list(learner.adapt(*batch[:2]).values) == names
    assert_same(learner, batch, plain_loss(learner.net, batch, 2, 0.1, names=names))


@pytest.mark.parametrize("kind", ["buffer", "frozen"])
def test_a_latent_vector_that_always_starts_at_zero(kind):
    def make():
        return Custom(
            lambda m, x: m.layers(x + m.latent), layers=network(), latent=nn.Parameter(torch.zeros(4))
        ).double()

    net, plain, batch = make(), make(), episodes(4)
    plain.layers = net.layers
    net.latent.requires_grad_(False)
    if kind == "buffer":
        net.register_buffer("latent", net._parameters.pop("latent").data)
    assert_same(MAML(net, 3, 0.5, adapted="latent"), batch, plain_loss(plain, batch, 3, 0.5, names=["latent"]))


def test_a_name_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match=r"'haed\.\*', which matches no tensor.*head\.weight"):
        MAML(network(), adapted=["haed.*"])
    with pytest.raises(ValueError, match="matches no tensor"):
        DCN(dk.nn.to_dcn(network(), "head"), adapted="head.decoder.glt")


@pytest.mark.parametrize("method", ["dcn", "leo"])
@pytest.mark.parametrize("adapted", ["head", "body.*"])
def test_codes_can_be_adapted_alone_or_left_out(method, adapted):
    def make(**options):
        torch.manual_seed(0)
        if method == "dcn":
            return DCN(dk.nn.to_dcn(network(), "head"), 2, 0.1, **options)
        net = network()
        net.head = dk.nn.GeneratedLinear(5, 3, code_size=2)
        return LEO(net, [nn.Linear(4, 4)], 2, 0.1, **options).double()

    batch, everything = episodes(4), make().adapt(*episodes(4)[:2]).values
    held = make(own_lr={name: 0.0 for name in everything if name[:4] != adapted[:4]})
    assert_close(make(adapted=adapted).eval()(*batch[:3]), held.eval()(*batch[:3]))


@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("per_element", [False, True])
def test_learned_rates(per_element, per_step):
    learner = MAML(network(), 3, 0.1, rates="learned", per_element=per_element, per_step=per_step, eval_steps=5)
    (rates,), batch = learner.rate_parameters(), episodes(4)
    sizes = [p.numel() if per_element else 1 for p in learner.net.parameters()]
    assert rates.shape == ((3, sum(sizes)) if per_step else (sum(sizes),))
    rates.data.uniform_(0, 0.3)

    def update(step, index, w, g):
        own = (rates[min(step, 2)] if per_step else rates).split(sizes)[index]
        return w - (own.view_as(w) if per_element else own) * g

    assert_same(learner, batch, loop(learner, batch, update))
    actual, learner.steps = learner.eval().meta_loss(*batch), 5
    assert_close(actual, loop(learner, batch, update))


@pytest.mark.parametrize("later", [False, True])
def test_a_parameter_as_the_rate_is_trained(later):
    lr, batch = nn.Parameter(torch.tensor(0.1, dtype=torch.float64)), episodes(4)
    learner = MAML(network(), 2, 0.3 if later else lr)
    if later:
        learner.lr = lr
    assert learner.rate_parameters() == [lr]
    assert_same(learner, batch, plain_loss(learner.net, batch, 2, lr))


def test_setting_lr_restarts_learned_rates():
    learner = MAML(network(), rates="log", own_lr={"head.bias": 0.5})
    learner.lr = 0.2
    torch.testing.assert_close(learner.rule.lr.exp(), torch.tensor([0.2, 0.2, 0.2, 0.5]).double())


OPTIMIZERS = [
    ("momentum", lambda parameters: torch.optim.SGD(parameters, 0.05, 0.9)),
    (SGD(0.5), lambda parameters: torch.optim.SGD(parameters, 0.05, 0.5)),
    ("adam", lambda parameters: torch.optim.Adam(parameters, 0.05)),
    (Adam((0.5, 0.9), 1e-3), lambda parameters: torch.optim.Adam(parameters, 0.05, (0.5, 0.9), 1e-3)),
]


@pytest.mark.parametrize(("ours", "theirs"), OPTIMIZERS)
def test_optimisers_take_torchs_steps_and_go_on_from_a_state(ours, theirs):
    learner, (x, y, _, _) = MAML(network(), 2, 0.05, optimizer=ours).eval(), episodes(4)
    state = learner.adapt(x, y, 3, state=learner.adapt(x, y))
    assert state.steps == 5
    for task in range(2):
        net = copy.deepcopy(learner.net)
        optimizer = theirs(net.parameters())
        for _ in range(5):
            optimizer.zero_grad()
            fn.cross_entropy(net(x[task]), y[task]).backward()
            optimizer.step()
        assert_close({name: value[task] for name, value in state.values.items()}, dict(net.named_parameters()))


@pytest.mark.parametrize("optimizer", ["momentum", Adam(eps=1e-3)])
def test_an_optimisers_meta_gradient_is_the_slope_even_where_a_gradient_is_zero(optimizer):
    learner, batch = MAML(network(), 3, 0.05, optimizer=optimizer), episodes(4)
    batch[0][..., 0] = 0

    def loss(weight):
        learner.net.body[0]._parameters["weight"] = weight
        return learner.meta_loss(*batch)

    assert torch.autograd.gradcheck(loss, learner.net.body[0].weight.detach().requires_grad_())


def test_gradients_flow_through_a_state_that_is_gone_on_from():
    learner, (x, y, queries, targets) = MAML(network(), 1, 0.1), episodes(4)
    state = learner.adapt(x, y, 2, state=learner.adapt(x, y))
    actual = learner.mean_loss(learner.predict(state, queries), targets)
    expected = plain_loss(learner.net, (x, y, queries, targets), 3, 0.1)
    assert_close(with_gradients(actual, learner), with_gradients(expected, learner))


def test_a_loss_over_several_steps():
    learner, batch, total = MAML(network(), 3, 0.1, step_weights=[0.2, 0, 0.8]), episodes(4), 0
    for x, y, queries, targets in zip(*batch, strict=True):
        for share, weights in zip((0.2, 0, 0.8), descend(learner.net, x, y, 3, 0.1), strict=True):
            total = total + share * fn.cross_entropy(call(learner.net, weights, queries), targets) / 2
    assert_same(learner, batch, total)
    assert_close(learner.eval().meta_loss(*batch), plain_loss(learner.net, batch, 3, 0.1))
    with pytest.raises(ValueError, match="one weight for each of 2 steps"):
        MAML(network(), 2, step_weights=[1.0])


def test_a_loss_that_sees_the_tasks_weights(together):
    net, batch = network(), episodes(4)

    def proximal(output, target, weights):
        distance = sum((weights[name] - start).square().sum() for name, start in net.named_parameters())
        return fn.cross_entropy(output, target) + 2 * distance + weights["head.bias"].abs().sum()

    learner = MAML(net, 3, 0.1, inner_loss=proximal)
    assert_same(learner, batch, loop(learner, batch, lambda step, index, w, g: w - 0.1 * g, proximal))


def test_a_subclass_adapts_stock_layers():
    class StartsHalved(InnerLoopLearner):
        def start(self, support, targets):
            state = super().start(support, targets)
            state.values["head.bias"] = state.values["head.bias"] / 2
            return state

    learner, batch = StartsHalved(network(), ["head.*"], 2, 0.1), episodes(4)
    halved = copy.deepcopy(learner.net)
    halved.head.bias.data /= 2
    assert_close(learner.meta_loss(*batch), plain_loss(halved, batch, 2, 0.1, names=["head.weight", "head.bias"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_element": True}, "for learned rates"),
        ({"optimizer": "rmsprop"}, "optimizer must be"),
        ({"lr": torch.tensor(0.1), "rates": "log"}, "rates='fixed' only"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        MAML(network(), **options)

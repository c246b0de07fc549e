"""Second-order MAML equals a plain float64 loop, on networks as people write and publish them."""

import copy

import pytest
import torch
import torch.nn.functional as fn
from torch import nn
from torch.utils.checkpoint import checkpoint

import dcn_kernels as dk
from bench import networks
from dcn_meta import DCN, MAML
from support.networks import Custom, Residual, episodes
from support.plain_loop import assert_close, assert_equals_the_loop, plain_loss, task_of, with_gradients

batched = pytest.mark.usefixtures("together")


def double(batch):
    return [x.double() if x.is_floating_point() else x for x in batch]


def tokens(*shape, count=9):
    _, support_y, _, query_y = episodes(1)
    return [torch.randint(count, (2, 6, *shape)), support_y, torch.randint(count, (2, 4, *shape)), query_y]


@batched
@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("mlp", lambda: networks.regression(3, 10, 1, 1)),
        ("conv4", lambda: networks.images(2, 1, 1, 28, 28)),
        ("resnet12", lambda: networks.images(2, 1, 3, 32, 32)),
        ("siren", lambda: networks.regression(2, 64, 2, 3)),
        ("transformer", lambda: networks.text(2, 2, 128)),
        pytest.param("transformer-long", lambda: networks.text(2, 1, 1024), marks=pytest.mark.slow),
        ("unet", lambda: tuple(torch.rand(4, 2, 2, 3, 6, 8))),
    ],
)
def test_the_benchmarks_networks(name, batch):
    work = networks.WORKLOADS[name]
    assert_equals_the_loop(work.net(), double(batch()), 1 if "long" in name else work.steps, work.lr / 10)


class Hardsigmoid(nn.Module):
    def forward(self, x):
        return fn.relu6(x + 3) / 6


@batched
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_tiny_patch16_224", {"img_size": 32, "depth": 2}),
        ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 16, 16, 24), "ls_init_value": 0.5}),
        ("mobilenetv3_small_050", {}),
        ("resnet10t", {"channels": (8, 8, 16, 16)}),
    ],
)
def test_timm(name, options):
    timm = pytest.importorskip("timm")
    net = timm.create_model(name, num_classes=3, **options).double()
    plain = copy.deepcopy(net)
    for module in plain.modules():  # torch's own has no second derivative
        if isinstance(getattr(module, "gate", None), nn.Hardsigmoid):
            module.gate = Hardsigmoid()
    assert_equals_the_loop(net, episodes(3, 32, 32), 1, 1e-4, plain)


@batched
def test_resnet18_with_frozen_stages():
    net = pytest.importorskip("torchvision").models.resnet18(num_classes=3)
    net.layer3.requires_grad_(False)
    net.layer4.requires_grad_(False)
    assert_equals_the_loop(net, episodes(3, 36, 36), steps=1, lr=1e-4)


class Encoder(nn.Module):
    def __init__(self, batch_first=True, norm_first=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=batch_first, norm_first=norm_first)
        self.adapter, self.head, self.batch_first = nn.Linear(8, 8), nn.Linear(8, 3), batch_first
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first and not norm_first)

    def forward(self, x, padding):
        x = self.adapter(x)
        y = self.encoder(x if self.batch_first else x.transpose(0, 1), src_key_padding_mask=padding)
        return self.head(y[:, 0] if self.batch_first else y[0])


def padded_sequences():
    batch = episodes(5, 8)
    for index in (0, 2):
        lengths = torch.randint(1, 6, (*batch[index].shape[:2], 1))
        batch[index] = {"x": batch[index], "padding": torch.arange(5) >= lengths}
    return batch


@batched
@pytest.mark.parametrize(("batch_first", "norm_first"), [(True, False), (False, True)])
@pytest.mark.parametrize("frozen", [False, True])
def test_transformer_encoder_with_a_padding_mask(batch_first, norm_first, frozen):
    net = Encoder(batch_first, norm_first)
    net.encoder.requires_grad_(not frozen)
    assert_equals_the_loop(net, padded_sequences())


def test_transformer_encoder_in_evaluation():
    """Alone, torch would take a path that reads the layers' own weights."""
    learner, batch = MAML(Encoder().double(), 2, 0.05), padded_sequences()[:3]
    expected = learner(*batch)
    with torch.inference_mode():
        assert_close(learner.eval()(*batch), expected)


@batched
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5, batch_first=True),
        lambda: nn.LSTM(4, 6, 2, bidirectional=True, proj_size=5),
        lambda: nn.LSTM(4, 5, bias=False),
        lambda: nn.GRU(4, 5, 2, batch_first=True, bidirectional=True),
        lambda: nn.GRU(4, 5, bias=False),
        lambda: nn.RNN(4, 5, 2, nonlinearity="relu"),
        lambda: nn.RNN(4, 5),
    ],
)
def test_recurrent_networks(make):
    def run(m, x):
        output, state = m.rnn(x if m.rnn.batch_first else x.transpose(0, 1))
        last = state[0].sum(0) + state[1].sum(0)[:, :5] if isinstance(state, tuple) else state.sum(0)
        return m.head(output.mean(1 if m.rnn.batch_first else 0)[:, -5:] + last)

    net = Custom(run, rnn=make(), head=nn.Linear(5, 3))
    assert_equals_the_loop(net, episodes(3, 4))
    copy.deepcopy(net).float()


@batched
@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cells(cell):
    def run(m, x):
        state = None
        for now in x.unbind(1):
            state = m.cell(now, state)
        return state[0] if cell is nn.LSTMCell else state

    assert_equals_the_loop(Custom(run, cell=cell(4, 3)), episodes(3, 4))


def test_packed_sequences():
    def run(m, x):
        lengths = 1 + (x[:, 0, 0] > 0).long() + (x[:, 0, 1] > 0).long()
        output, (state, _) = m.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return state.sum(0) + nn.utils.rnn.pad_packed_sequence(output)[0].sum(0)[:, 1:4]

    assert_equals_the_loop(Custom(run, rnn=nn.LSTM(4, 3, 2, bidirectional=True)), episodes(3, 4))


def heat_residual(m, x):
    """u_t - u_xx, and u."""
    x = x.requires_grad_()
    u = m.field(x)
    (first,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
    return torch.cat((first[:, 1:] - second[:, :1], u), 1)


def field(*middle):
    return nn.Sequential(nn.Linear(2, 8), *middle, nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


def test_a_physics_informed_network(detours):
    net, batch = Custom(heat_residual, field=field()), double(networks.regression(3, 7, 2, 2))
    assert_equals_the_loop(net, batch)
    assert not any("one task at a time" in reason for reason in detours())
    assert not batch[0].requires_grad
    learner = MAML(net, 2, 0.05)
    expected = learner(*batch[:3])
    with torch.inference_mode():
        answers = learner.eval()(*batch[:3])
    assert_close(answers, expected)
    assert not answers.requires_grad


TRANSFORMS = {
    "jvp": lambda m, x: torch.func.jvp(m.field, (x,), (x.cos(),))[1],
    "jacrev": lambda m, x: torch.vmap(torch.func.jacrev(m.field))(x).sum(2),
    "hessian": lambda m, x: torch.vmap(torch.func.hessian(m.field))(x).diagonal(0, 2, 3).sum(2),
    "autograd.functional": lambda m, x: torch.autograd.functional.jvp(m.field, x, x.cos(), create_graph=True)[1],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_forward_that_uses_a_transform(transform):
    assert_equals_the_loop(Custom(TRANSFORMS[transform], field=field()), double(networks.regression(2, 5, 2, 1)), 3)


def assert_is_the_slope(learner, batch):
    """For networks on which torch's own loop has a wrong derivative."""
    parameters = list(learner.double().parameters())
    direction = [torch.randn_like(each) for each in parameters]
    _, gradients = with_gradients(learner.meta_loss(*batch), learner)
    losses = []
    for distance in (1e-6, -2e-6):
        with torch.no_grad():
            torch._foreach_add_(parameters, direction, alpha=distance)
        losses.append(learner.meta_loss(*batch))
    slope = sum((gradient * step).sum() for gradient, step in zip(gradients, direction, strict=True))
    torch.testing.assert_close(slope, (losses[0] - losses[1]) / 2e-6, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_norms_in_a_physics_informed_network(norm):
    net = Custom(heat_residual, field=field(norm(8)))
    assert_is_the_slope(MAML(net, 1, 1e-3), double(networks.regression(2, 7, 2, 2)))


@batched
@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm(wrap):
    def by_hand(m, x):
        return m.head(fn.linear(x, m.g * fn.normalize(m.v), m.bias).tanh())

    net = nn.Sequential(wrap(nn.Linear(4, 5).double()), nn.Tanh(), nn.Linear(5, 3))
    bias, g, v = net[0].parameters()
    assert_equals_the_loop(net, episodes(4), lr=0.5, plain_net=Custom(by_hand, bias=bias, g=g, v=v, head=net[2]))
    assert_is_the_slope(MAML(net, 2, 0.5), episodes(4))


def gpt2_with_lora():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 19, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora).double().eval()


def sentences(tasks, samples):
    ids, mask = torch.randint(19, (tasks, samples, 8)), torch.arange(8) < torch.randint(2, 8, (tasks, samples, 1))
    return {"input_ids": ids, "attention_mask": mask.long()}, ids.masked_fill(~mask, -100)


def next_token_loss(output, labels):
    return fn.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@batched
def test_gpt2_with_lora_and_an_attention_mask():
    assert_equals_the_loop(gpt2_with_lora(), [*sentences(3, 2), *sentences(3, 3)], lr=1.0, loss=next_token_loss)


def test_gpt2_answers_with_its_own_kind_of_output():
    learner, (x, y), (queries, _) = (
        MAML(gpt2_with_lora(), 1, 1.0, loss=next_token_loss),
        sentences(3, 2),
        sentences(3, 4),
    )
    state = learner.eval().adapt(x, y)
    logits = learner.predict(state, queries).logits
    assert_close(learner.predict(state, queries | {"use_cache": False}).logits, logits)
    assert_close(learner.module(state, 1)(**{key: value[1] for key, value in queries.items()}).logits, logits[1])


LAYERS = {
    "attention": (
        lambda m, x: m.b(fn.scaled_dot_product_attention(*m.a(x)[:, None].chunk(3, -1)).mean((1, 2))),
        lambda: {"a": nn.Linear(4, 12), "b": nn.Linear(4, 3)},
        (5, 4),
    ),
    "transposed convolution": (lambda m, x: m.a(x).mean(2), lambda: {"a": nn.ConvTranspose1d(2, 3, 3, 2)}, (2, 4)),
    "3-d convolution": (lambda m, x: m.a(x).mean((2, 3, 4)), lambda: {"a": nn.Conv3d(2, 3, 2)}, (2, 3, 3, 3)),
    "PReLU": (lambda m, x: m.b(m.a(x)), lambda: {"a": nn.Linear(4, 3), "b": nn.PReLU(3)}, (4,)),
    "bare parameter": (lambda m, x: (x @ m.w).tanh() * m.s, lambda: {"w": parameter(4, 3), "s": parameter()}, (4,)),
    "a layer's weight": (lambda m, x: fn.linear(x, m.a.weight) * m.a.bias, lambda: {"a": nn.Linear(4, 3)}, (4,)),
    "sequence first": (lambda m, x: m.a(x.transpose(0, 1)).tanh().mean(0), lambda: {"a": nn.Linear(4, 3)}, (6, 4)),
    "divided by len": (lambda m, x: m.a(x) / len(x), lambda: {"a": nn.Linear(4, 3)}, (4,)),
    "positions": (lambda m, x: m.a(x + torch.arange(len(x))[:, None]), lambda: {"a": nn.Linear(4, 3)}, (4,)),
    "batch statistics": (lambda m, x: m.a(x - x.mean(0)).cumsum(0), lambda: {"a": nn.Linear(4, 3)}, (4,)),
    "a check": (lambda m, x: m.a(x) if x.isfinite().all() else None, lambda: {"a": nn.Linear(4, 3)}, (4,)),
}


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


@batched
@pytest.mark.parametrize("name", LAYERS)
def test_what_runs_for_all_tasks_at_once(name):
    run, members, shape = LAYERS[name]
    assert_equals_the_loop(Custom(run, **members()), episodes(*shape, tasks=3))


@batched
def test_residual_network():
    assert_equals_the_loop(Residual(), episodes(2, 8, 8, tasks=3))


@batched
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"padding_idx": -1}])
def test_embedding(options):
    net = nn.Sequential(nn.Embedding(5, 2, **options), nn.Flatten(), nn.Tanh(), nn.Linear(8, 3))
    assert_equals_the_loop(net, tokens(4, count=5))


def test_a_token_past_the_table_is_not_read_from_the_next_task():
    batch = tokens(4)
    batch[0][0, 0, 0] = 9
    with pytest.raises(IndexError):
        MAML(nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(8, 3))).meta_loss(*batch)


def swallows_errors(m, x):
    try:
        return m.a(x) * x.sum().item()
    except Exception:
        return m.b(x)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def counting(m, x):
    m.calls += 1
    return m.a(x) * (m.calls / 4)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m.a(x) if x.sum() > 0 else m.b(x),
        lambda m, x: m.a(x / x.abs().max().item()),
        lambda m, x: m.a(x) + m.b(x[x[:, 0] > x[:, 0].median()]).mean(0),
        lambda m, x: m.a(x) + m.a.bias.data,
        lambda m, x: Doubling.apply(m.a(x)),
        lambda m, x: m.a(torch.from_numpy(x.numpy() ** 2)),
        swallows_errors,
        counting,
    ],
)
def test_what_runs_one_task_at_a_time(run, detours):
    net, batch = Custom(run, a=nn.Linear(4, 3), b=nn.Linear(4, 3)), episodes(4, tasks=4)
    net.register_buffer("calls", torch.tensor(0))
    batch[0] += torch.tensor([1, -1, 1, -1]).view(4, 1, 1)
    assert_equals_the_loop(net, batch, steps=3)
    assert any("one task at a time" in reason for reason in detours())


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_network_that_updates_its_buffers(wrap):
    assert_equals_the_loop(nn.Sequential(wrap(nn.Linear(4, 5)), nn.Tanh(), nn.Linear(5, 3)), episodes(4, tasks=3), 3)


def test_a_loss_on_hooked_features():
    net, features = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), {}
    net[1].register_forward_hook(lambda module, inputs, output: features.update(hidden=output))

    def loss(output, target):
        return fn.cross_entropy(output, target) + features["hidden"].square().mean()

    assert_equals_the_loop(net, episodes(4, tasks=3), loss=loss)
    assert features["hidden"].sum().isfinite()


@batched
def test_a_loss_on_what_the_forward_stored():
    def run(m, x):
        m.features = m.a(x).tanh()
        return m.b(m.features)

    net, batch = Custom(run, a=nn.Linear(4, 5), b=nn.Linear(5, 3)), episodes(4, tasks=3)
    assert_equals_the_loop(
        net, batch, loss=lambda y, target: fn.cross_entropy(y, target) + net.features.square().mean()
    )
    learner = MAML(net).eval()
    state = learner.adapt(*batch[:2])
    learner.predict(state, batch[2])
    assert_close(net.features, fn.linear(batch[2][-1], state.values["a.weight"][-1], state.values["a.bias"][-1]).tanh())


def test_a_forward_that_writes_to_its_input():
    net, batch = Custom(lambda m, x: m.layer(x.mul_(2)), layer=nn.Linear(4, 3)), episodes(4)
    before = copy.deepcopy(batch)
    assert_equals_the_loop(net, batch)
    assert_close(batch, before)


@pytest.mark.parametrize("hooked", [False, True])
def test_activation_checkpointing(hooked):
    body = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))
    if hooked:
        body.register_forward_hook(lambda *_: None)
    net = Custom(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=body)
    assert_equals_the_loop(net, episodes(4), plain_net=body)


@batched
def test_a_compiled_module():
    net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    assert_equals_the_loop(torch.compile(net, backend="aot_eager"), episodes(4), plain_net=net)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_transforms_around_a_learner(norm):
    options = {"track_running_stats": False} if norm is nn.BatchNorm1d else {}
    net = nn.Sequential(nn.Linear(4, 5), norm(5, **options), nn.Tanh(), nn.Linear(5, 3)).double()
    learner, (x, y, queries, targets) = MAML(net, 2, 0.1), episodes(4)

    def loss(scale):
        return learner.meta_loss(x * scale[0], y, queries * scale[1], targets)

    ones = torch.ones(2, dtype=torch.float64)
    slopes = [
        torch.autograd.functional.jacobian(loss, ones + step)
        for step in 1e-6 * torch.cat((torch.eye(2), -torch.eye(2))).double()
    ]
    assert_close(torch.func.jacfwd(loss)(ones), torch.autograd.functional.jacobian(loss, ones))
    expected = (torch.stack(slopes[:2]) - torch.stack(slopes[2:])) / 2e-6
    torch.testing.assert_close(torch.func.hessian(loss)(ones), expected, rtol=1e-6, atol=1e-7)


def test_highers_meta_gradient():
    higher = pytest.importorskip("higher")
    net, batch, losses = Residual().double(), episodes(2, 8, 8), []
    for x, y, queries, targets in zip(*batch, strict=True):
        optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 0.05)
        with higher.innerloop_ctx(net, optimizer, copy_initial_weights=False) as (fast, inner):
            for _ in range(2):
                inner.step(fn.cross_entropy(fast(x), y))
            losses.append(fn.cross_entropy(fast(queries), targets))
    assert_close(with_gradients(plain_loss(net, batch, 2, 0.05), net), with_gradients(torch.stack(losses).mean(), net))


def remembering(m, x):
    m.average = (m.average + x.mean(0)) / 2
    return m.layer(x - m.average)


def test_state_in_a_plain_attribute():
    layer = nn.Linear(4, 3)
    net, plain = (Custom(remembering, layer=layer, average=torch.zeros(4)) for _ in range(2))
    assert_equals_the_loop(net, episodes(4, tasks=3), 3, plain_net=plain)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_view_of_four_dimensional_weights(hooked):
    def run(m, x):
        weight = m.conv.weight - m.conv.weight.view(3, -1).mean(1).view(3, 1, 1, 1)
        return fn.conv2d(x + m.position.view(2, 3, 3), weight).flatten(1)

    net = Custom(run, conv=nn.Conv2d(2, 3, 3, bias=False), position=parameter(1, 2, 3, 3))
    if hooked:
        net.register_forward_hook(lambda *_: None)
    assert_equals_the_loop(net, episodes(2, 3, 3))


def test_tensors_kept_in_containers_stay_usable():
    def run(m, x):
        mask = m.masks.setdefault(len(x), x.new_ones(len(x), len(x)).tril())
        return m.layer(mask @ x)

    def loss(output, target):
        seen.append(output.detach())
        return fn.cross_entropy(output, target)

    net, batch, seen = Custom(run, layer=nn.Linear(4, 3), masks={}), episodes(4, tasks=3), []
    assert_equals_the_loop(net, batch, loss=loss)
    assert torch.cat([*seen, copy.deepcopy(net)(batch[0][0])]).isfinite().all()


@batched
def test_a_cache_for_evaluation_does_not_outlive_its_weights():
    class Cached(nn.Linear):
        def train(self, mode=True):
            self.cache.clear()
            return super().train(mode)

        def forward(self, x):
            return x @ (self.weight.T if self.training else self.cache.setdefault("weight", self.weight.T))

    net, batch = Cached(4, 3).double(), episodes(4)[:3]
    net.cache = {}
    learner = MAML(net, 2, 0.1)
    assert_close(learner(*batch), learner.eval()(*batch))


def test_a_dcn_layer_in_a_transformer_layer():
    net = dk.nn.to_dcn(Encoder(), "encoder.layers.0.linear1").double()
    learner, batch = DCN(net).eval(), padded_sequences()
    state = learner.adapt(*batch[:2])
    assert_close(learner.module(state, 1)(**task_of(batch[2], 1)), learner.predict(state, batch[2])[1])

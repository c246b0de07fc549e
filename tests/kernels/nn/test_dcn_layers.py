"""The decoder, and DCN layers as ordinary modules."""

import copy

import pytest
import torch
import torch.nn.functional as fn
from torch import nn

import dcn_kernels as dk
from support.networks import Custom, assert_same_to_second_order


def small_decoder(states=2):
    return dk.nn.Decoder(tile=4, states=states, latent=(2, 3), hidden=(4, 5)).double()


def decoded(layer, choice):
    """The layer's weights `[out, in, P]`, in plain PyTorch."""
    decoder = layer.decoder
    hidden = torch.einsum("pgi,moi->pmgo", layer.latent, decoder.glt).flatten(1, 2)
    hidden = fn.batch_norm(hidden.mT, None, None, decoder.hidden_weight, decoder.hidden_bias, True).mT
    heads = torch.einsum("pgi,msi->pmgs", fn.elu(hidden), decoder.heads_weight) + decoder.heads_bias
    tiles = (fn.softshrink(heads, decoder.lambd) * choice[:, None, None]).sum(3).flatten(1)
    tiles = fn.layer_norm(tiles, tiles.shape[1:]) * layer.gain[:, None] + layer.shift[:, None]
    tiles = tiles.unflatten(1, (decoder.tile, decoder.tile))[None]
    return fn.interpolate(tiles, layer.size, mode="bilinear", align_corners=True)[0].permute(1, 2, 0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("arguments", "options", "shape"),
    [
        ((4, 4), {}, (3, 4)),
        ((7, 1), {"bias": False}, (2, 3, 7)),
        ((1, 6), {}, (1,)),
        ((3, 5, 3), {"stride": 2, "padding": 1}, (2, 3, 6, 5)),
        ((4, 6, (2, 3)), {"groups": 2, "dilation": 2, "bias": False}, (2, 4, 6, 6)),
        ((2, 3, 2), {"padding": "same"}, (2, 4, 4)),
        ((2, 3, 3), {"padding": 1, "padding_mode": "circular"}, (2, 2, 4, 4)),
    ],
)
def test_a_layer_is_the_stock_one_with_decoded_weights(arguments, options, shape, training):
    kinds = (dk.nn.DCNLinear, nn.Linear) if len(arguments) == 2 else (dk.nn.DCNConv2d, nn.Conv2d)
    layer, stock = kinds[0](*arguments, **options, decoder=small_decoder()), kinds[1](*arguments, **options)
    x, choices = torch.randn(shape, dtype=torch.float64, requires_grad=True), []
    layer.running_choice.copy_(torch.rand_like(layer.running_choice).softmax(1))
    choose = layer._choose
    layer._choose = lambda *arguments: choices.append(choose(*arguments)) or choices[0]
    actual = layer.train(training)(x)
    weights = {
        "weight": decoded(layer, choices[0] if training else layer.running_choice).reshape(stock.weight.shape),
        "bias": layer.bias,
    }
    assert_same_to_second_order(actual, torch.func.functional_call(stock, weights, x), [x, *layer.parameters()])
    assert actual.is_contiguous()


def test_training_routes_the_batch_and_evaluation_uses_the_running_choice():
    layer, x = dk.nn.DCNConv2d(3, 4, 2, 2, 1, decoder=small_decoder()), torch.randn(5, 3, 4, 4, dtype=torch.float64)
    choice = dk.firing_strengths(dk.capsule_route(x[None], layer.decoder.capsules["3x4"], 2, 2, 1))[0]
    trained = layer(x)
    torch.testing.assert_close(layer.running_choice, 0.9 / 4 + 0.1 * choice)
    layer.running_choice.copy_(choice.detach())
    torch.testing.assert_close(layer.eval()(x), trained)


def test_an_ordinary_network_trains_and_evaluates_sample_by_sample():
    def run(m, x):
        return m.head(m.hidden(m.conv(x).relu().view(len(x), -1)).relu())

    def stripes(count):
        labels, x = torch.randint(2, (count,)), torch.randn(count, 1, 4, 4) / 2
        x[:, :, ::2] += 1
        return torch.where(labels.bool()[:, None, None, None], x, x.mT), labels

    decoder = dk.nn.Decoder(tile=8, states=2, latent=(4, 4), hidden=(8, 4))
    conv, hidden = dk.nn.DCNConv2d(1, 4, 3, decoder=decoder), dk.nn.DCNLinear(16, 8, decoder=decoder)
    net = Custom(run, conv=conv, hidden=hidden, head=nn.Linear(8, 2).requires_grad_(False))
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(60):
        x, labels = stripes(32)
        optimizer.zero_grad()
        fn.cross_entropy(net(x), labels).backward()
        optimizer.step()
    x, labels = stripes(100)
    before, logits = copy.deepcopy(net.state_dict()), net.eval()(x)
    assert (logits.argmax(1) == labels).float().mean() > 0.9
    torch.testing.assert_close(torch.cat([net(sample[None]) for sample in x[:10]]), logits[:10], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_layers_of_one_size_share_their_capsule_weights():
    decoder = small_decoder()
    layers = [dk.nn.DCNLinear(3, 4, decoder=decoder), dk.nn.DCNConv2d(3, 2, 1, decoder=decoder)]
    layers.append(dk.nn.DCNConv2d(3, 2, 3, decoder=decoder))
    assert {key: tuple(w.shape) for key, w in decoder.capsules.items()} == {"3x1": (3, 1, 2), "3x9": (3, 9, 2)}
    assert {p.dtype for p in nn.ModuleList(layers).parameters()} == {torch.float64}


def test_without_states_there_is_one_head_and_no_routing():
    layer, x = dk.nn.DCNLinear(3, 5, decoder=small_decoder(0)), torch.randn(4, 3, dtype=torch.float64)
    assert not layer.decoder.capsules
    torch.testing.assert_close(layer(x), fn.linear(x, decoded(layer, x.new_ones(1, 1))[..., 0], layer.bias))


def test_hidden_gives_each_task_its_gradient_when_they_share_a_code():
    decoder, latent = small_decoder(), torch.randn(2, 2, 3, dtype=torch.float64)
    shared, apart = (codes.requires_grad_() for codes in (latent.expand(3, -1, -1, -1), latent.repeat(3, 1, 1, 1)))
    grad = torch.randn(3, 2, 4, 5, dtype=torch.float64)
    results = [torch.autograd.grad(decoder.hidden([codes])[0][0], codes, grad) for codes in (shared, apart)]
    torch.testing.assert_close(*results)


def test_given_moments_replace_those_of_the_batch():
    decoder, codes = small_decoder(), torch.randn(3, 2, 2, 3, dtype=torch.float64)
    (hidden,), moments = decoder.hidden([codes])
    torch.testing.assert_close(decoder.hidden([codes[1:2]], moments)[0][0], hidden[1:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tile": 1}, "tile"), ({"hidden": (48, 4)}, "multiple"), ({"tile": 10}, "divide"), ({"states": -1}, "states")],
)
def test_bad_decoders(options, message):
    with pytest.raises(ValueError, match=message):
        dk.nn.Decoder(**options)


def test_bad_layers_and_inputs():
    with pytest.raises(TypeError, match="decoder must be"):
        dk.nn.DCNLinear(3, 3, decoder=None)
    with pytest.raises(ValueError, match="divisible by groups"):
        dk.nn.DCNConv2d(3, 4, 1, groups=2, decoder=small_decoder())
    with pytest.raises(ValueError, match="expects 3 input channels, got 4"):
        dk.nn.DCNLinear(3, 3, decoder=small_decoder())(torch.zeros(2, 4))

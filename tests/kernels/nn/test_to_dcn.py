import pytest
import torch
from torch import nn

import dcn_kernels as dk
from support.networks import Custom, Residual


def dcn_layers(net):
    return {name: module for name, module in net.named_modules() if isinstance(module, dk.nn.DCNLayer)}


def normed(net):
    return {name for name, layer in dcn_layers(net).items() if (layer.gain == 1).all()}


def test_chosen_layers_of_any_width_share_one_decoder():
    net = Residual().double()
    text, result = repr(net), dk.nn.to_dcn(net, ["blocks.*.conv2", "blocks.1.skip.0", "last", "head"])
    layers = dcn_layers(result)
    assert list(layers) == ["blocks.0.conv2", "blocks.1.conv2", "blocks.1.skip.0", "last", "head"]
    assert len({layer.decoder for layer in layers.values()}) == 1
    assert result(torch.randn(4, 2, 8, 8, dtype=torch.float64)).view(4, 3).isfinite().all()
    assert torch.equal(result.project.weight, net.project.weight)
    assert repr(net) == text
    assert set(result.parameters()).isdisjoint(net.parameters())


@pytest.mark.parametrize(("width", "tile"), [(1, 8), (33, 40), (41, 48), (64, 64), (1000, 128)])
def test_the_default_tile_fits_the_widest_layer(width, tile):
    layer = dk.nn.to_dcn(nn.Linear(width, 1), "*")
    assert layer.decoder.tile == tile
    assert layer(torch.randn(2, width)).shape == (2, 1)


def test_a_given_or_present_decoder_is_used():
    decoder = dk.nn.Decoder(tile=8)
    first = dk.nn.to_dcn(Residual(), "last", decoder)
    assert first.last.decoder is decoder
    second = dk.nn.to_dcn(first, "head")
    assert second.head.decoder is second.last.decoder is not decoder
    assert list(decoder.capsules) == ["6x1"]


def test_the_gain_follows_the_forward_not_the_order_of_definition():
    net = Custom(lambda m, x: m.b(m.norm(m.a(x))), a=nn.Linear(4, 12), b=nn.Linear(12, 12), norm=nn.LayerNorm(12))
    result = dk.nn.to_dcn(net, "*")
    assert normed(result) == {"a"}
    assert result.b.gain.item() == pytest.approx(1 / 6)
    assert normed(dk.nn.to_dcn(net, "*", normed=True)) == {"a", "b"}
    assert not normed(dk.nn.to_dcn(net, "*", normed=False))


def test_the_gain_in_a_forward_that_branches():
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.ReLU())
    assert normed(dk.nn.to_dcn(Custom(lambda m, x: m.f(x) if x.dim() == 2 else x, f=layers), "f.*")) == {"f.0"}


def test_a_layer_under_two_names_stays_one_layer():
    layer = nn.Linear(4, 4)
    result = dk.nn.to_dcn(nn.Sequential(layer, nn.ReLU(), layer), "2")
    assert result[0] is result[2]
    assert isinstance(result[0], dk.nn.DCNLinear)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "at least one"),
        (["last", "hed"], "'hed' matches no.*'head'"),
        ("norm", "matches no Linear or Conv2d"),
        ("twice", "'twice'.*tied to those of layer 'tied'"),
        ("spare", "'spare'.*hooks"),
        ("project", "'project'.*parametrisation"),
    ],
)
def test_refusals(layers, message):
    net = Residual()
    net.spare.register_forward_hook(print)
    nn.utils.parametrizations.weight_norm(net.project)
    with pytest.raises(ValueError, match=message):
        dk.nn.to_dcn(net, layers)


def test_the_output_projection_of_attention_is_refused():
    with pytest.raises(ValueError, match="reads its weight without calling it"):
        dk.nn.to_dcn(nn.TransformerEncoderLayer(8, 2, 8), "*")

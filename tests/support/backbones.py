"""A stand-in for a pretrained model."""

import pytest
from torch import nn

from dcn_meta.data import backbone


@pytest.fixture
def small_backbone(monkeypatch):
    """The name of a tiny model with random weights, for pictures 24 high and 32 wide."""
    timm = pytest.importorskip("timm")
    model = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.AvgPool2d((3, 4)), nn.Flatten())
    model.pretrained_cfg = {"input_size": (3, 24, 32)}
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)
    yield "small"
    backbone.load_backbone.cache_clear()

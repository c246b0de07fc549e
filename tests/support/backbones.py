"""A stand-in for a pretrained model."""

from pathlib import Path

import pytest

from dcn_meta.data import backbone


@pytest.fixture
def small_backbone(tmp_path):
    """The name of a tiny timm model with random weights, for pictures of 32x32."""
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", zero_init_last=False)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    yield Path(f"local-dir:{tmp_path / 'model'}")
    backbone.load_backbone.cache_clear()

import sys
import zipfile

import pytest
import torch
from PIL import Image, ImageOps

from dcn_meta.data import ImageFolder, Preprocess, backbone, load_images, preprocess
from support.episodes import nearest_accuracy
from support.images import noise, save

timm = pytest.importorskip("timm")


def publish(folder):
    """A tiny model with random weights, saved as timm's hub saves one."""
    model = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    backbone.load_backbone.cache_clear()
    return model


def features(model, pictures, config):
    inputs = torch.stack(list(map(timm.data.create_transform(**config), pictures)))
    return model.forward_head(model.forward_features(inputs), pre_logits=True).detach()


def test_features_are_the_models_own_and_cached_until_its_weights_change(tmp_path, monkeypatch):
    paths = [save(noise(n, (40 + 9 * n, 50)), tmp_path / f"photos/c{n // 5}/{n}.png") for n in range(10)]
    name = f"local-dir:{tmp_path / 'model'}"

    def load():
        return ImageFolder(tmp_path / "photos", backbone=name, classes={"test": ["c0", "c1"]})

    for _ in range(2):
        model = publish(tmp_path / "model")
        config, pictures = timm.data.resolve_model_data_config(model), list(map(Image.open, paths))
        whole = [ImageOps.pad(picture, (160, 160), Image.Resampling.BILINEAR, "grey") for picture in pictures]
        expected = features(model, whole, config | {"crop_pct": 1.0})
        released = load_images(paths, Preprocess("backbone", backbone=name))
        torch.testing.assert_close(released, features(model, pictures, config))
        state = torch.get_rng_state()
        data = load()
        assert torch.equal(state, torch.get_rng_state())
        assert data.input_shape == expected.shape[1:]
        torch.testing.assert_close(data._samples, expected)
        torch.testing.assert_close(load_images(paths[3:4], data.preprocess), expected[3:4])
    strip = save(Image.new("RGB", (30_000, 1), "red"), tmp_path / "strip.png")
    square = save(Image.new("RGB", (9, 9), "red"), tmp_path / "square.png")
    torch.testing.assert_close(*load_images([strip, square], Preprocess("backbone", backbone=name)))
    assert load_images([strip], data.preprocess).isfinite().all()
    monkeypatch.delattr(preprocess, "decode")
    assert torch.equal(load()._samples, data._samples)


def test_bad_backbones_get_one_line(tmp_path, monkeypatch):
    path = save(noise(0), tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"^cannot load the backbone 'resnet19': Unknown model.*$"):
        load_images([path], Preprocess("backbone", backbone="timm/resnet19"))
    with pytest.raises(ValueError, match="cannot be augmented"):
        ImageFolder(tmp_path, backbone="resnet18", augment=True)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ImportError, match="`vision` extra"):
        load_images([path], Preprocess("backbone", backbone="resnet19"))


def test_pretrained_features_tell_real_photos_apart(shared, tmp_path):
    classes = ["Banana", "Kiwi", "Leek", "Oatly-Oat-Milk", "Watermelon"]
    with zipfile.ZipFile(shared / "data/grocery/grocery84.zip") as archive:
        for label in classes:
            archive.extractall(tmp_path, [name for name in archive.namelist() if f"/{label}/" in name][::9][:4])
    data = ImageFolder(tmp_path, backbone="timm/resnet18.a1_in1k", classes={"test": classes})
    assert data.preprocess == Preprocess("backbone", backbone="resnet18.a1_in1k", version=2)
    assert data.input_shape == (512,)
    assert nearest_accuracy(data.episodes("test", shots=3).batch(0, 40)) > 0.7

import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from dcn_meta.data import ImageFolder, cache, preprocess
from support.images import codes, numbered, save, write_classes


@pytest.fixture
def arrays(tmp_path, monkeypatch):
    monkeypatch.setenv("DCN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/arrays"


@pytest.fixture
def folder(tmp_path, arrays):
    return write_classes(tmp_path / "photos", numbered(3, 2))


def load(path, size=4):
    classes = {"test": numbered(3, 2)}
    return ImageFolder(path, size, classes=classes).episodes("test", ways=3).batch(0, 20).support_x


def test_images_are_decoded_once_for_each_size(folder, monkeypatch):
    small, large = load(folder), load(folder, 6)
    monkeypatch.delattr(preprocess, "decode")
    assert torch.equal(load(folder), small)
    assert torch.equal(load(folder, 6), large)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_changed_image_is_never_served_stale(folder, arrays, tmp_path, zipped):
    def greens():
        path = shutil.make_archive(tmp_path / "photos", "zip", folder) if zipped else folder
        return set(codes(load(path))[1].flatten().tolist())

    path = save(Image.new("RGB", (12, 12), (0, 7, 0)), folder / "c00/a.bmp")
    assert greens() == {0, 1, 7}
    before = path.stat()
    save(Image.new("RGB", (12, 12), (0, 9, 0)), tmp_path / "a.bmp").replace(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert greens() == {0, 1, 9}
    path.unlink()
    assert greens() == {0, 1}
    assert len(list(arrays.iterdir())) == 2  # the pixels, and the files' digests


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the cache was unpickled",)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:150]),
        lambda path: path.write_bytes(path.read_bytes()[:-30]),
        lambda path: path.write_bytes(pickle.dumps(Trap())),
        lambda path: np.save(path, np.array([Trap()])),
    ],
    ids=["empty", "truncated", "keys", "pickle", "objects"],
)
def test_a_damaged_entry_is_rebuilt_and_never_unpickled(folder, arrays, damage):
    expected = load(folder)
    for entry in list(arrays.iterdir()):
        damage(entry)
    assert torch.equal(load(folder), expected)
    for entry in list(arrays.iterdir()):
        damage(entry)
    (folder / "c00/000.png").touch()
    assert torch.equal(load(folder), expected)


def test_an_interrupted_write_leaves_nothing(folder, arrays, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load(folder)
    assert not list(arrays.iterdir())


def test_an_unwritable_cache_only_warns(folder, arrays):
    arrays.parent.write_text("a file")
    with pytest.warns(UserWarning, match="set DCN_CACHE"):
        assert load(folder).shape == (20, 3, 3, 4, 4)


def test_only_new_images_are_computed(folder, monkeypatch, tmp_path):
    load(folder)
    decode, decoded = preprocess.decode, []
    monkeypatch.setattr(preprocess, "decode", lambda files, read: decoded.extend(files) or decode(files, read))
    monkeypatch.setattr(cache, "_CHUNK", 4)
    save(Image.new("RGB", (12, 12), (1, 7, 0)), folder / "c01/0.png")
    grown = load(folder)
    assert [file.parts for file in decoded] == [("c01", "0.png")]
    monkeypatch.setenv("DCN_CACHE", str(tmp_path / "empty"))
    assert torch.equal(grown, load(folder))


def test_what_a_killed_writer_left_is_cleared_but_a_live_writers_file_is_not(folder, arrays):
    load(folder)
    dead, live = (arrays / f"{letter * 24}-0.partial" for letter in "ab")
    dead.touch()
    live.touch()
    with cache.lock("b" * 24):
        load(folder)
    assert list(arrays.glob("*.partial")) == [live]

import numpy as np
import pytest
import torch
from PIL import Image

from dcn_meta.data import Preprocess, images, load_images
from support.images import noise, save


def read(path, size=16):
    return load_images([path], Preprocess("photo", size))[0] * 255


GREYS = np.arange(256, dtype=np.uint8).reshape(16, 16)
GREY = Image.fromarray(GREYS)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", GREY),
        ("palette.png", GREY.convert("P")),
        ("palette.GIF", GREY.convert("P")),
        ("opaque.png", GREY.convert("RGBA")),
        ("grey-alpha.png", GREY.convert("LA")),
        ("cmyk.tif", GREY.convert("RGB").convert("CMYK")),
        ("deep.png", Image.fromarray(GREYS.astype(np.uint16) * 257)),
        ("deep.tif", Image.fromarray((GREYS.astype(np.uint16) * 257).astype(">u2"))),
        ("deep.pgm", Image.fromarray(GREYS.astype(np.int32) * 257)),
        ("float.tif", Image.fromarray(GREYS / np.float32(255))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_mode_gives_the_same_pixels(tmp_path, name, image):
    torch.testing.assert_close(read(save(image, tmp_path / name)), torch.tensor(GREYS).float().expand(3, 16, 16))


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    path = save(Image.new("RGB", (16, 16), (200, 30, 90)).convert("CMYK"), tmp_path / "a.jpg", quality=100)
    assert read(path)[:, 8, 8].tolist() == pytest.approx([200, 30, 90], abs=2)


def test_transparency_shows_white_and_not_hidden_pixels(tmp_path):
    assert read(save(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), tmp_path / "a.png")).min() == 255
    assert read(save(Image.new("P", (4, 4), 0), tmp_path / "b.png", transparency=0)).min() == 255


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp"])
def test_exif_rotation_is_applied(tmp_path, name):
    upright, exif = GREY.resize((640, 480)).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    turned = save(upright.transpose(Image.Transpose.ROTATE_90), tmp_path / name, exif=exif)
    assert (read(turned) - read(save(upright, tmp_path / "upright.png"))).abs().max() < 5


def test_any_shape_gives_its_central_square(tmp_path):
    wide = Image.new("RGB", (48, 16))
    wide.paste(noise(0, (16, 16)), (16, 0))
    assert torch.equal(read(save(wide, tmp_path / "a.png")), read(save(noise(0, (16, 16)), tmp_path / "b.png")))
    assert read(save(noise(0, (1, 5000)), tmp_path / "thin.png")).shape == (3, 16, 16)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("keep", [0, 0.02, 0.6])
def test_a_corrupt_image_is_named(tmp_path, suffix, keep):
    path = save(noise(0, (64, 64)), tmp_path / f"broken{suffix}")
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    with pytest.raises(ValueError, match=rf"^cannot read image .*broken{suffix}: .*$"):
        read(path)


def test_values_with_no_known_scale_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"a\.tif: its values are outside \[0, 1\]"):
        read(save(Image.fromarray(GREYS.astype(np.float32)), tmp_path / "a.tif"))


@pytest.mark.parametrize("side", [11_400, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255 ".encode())
    with pytest.raises(ValueError, match=r"huge\.pgm is over the limit of 128 megapixels"):
        read(tmp_path / "huge.pgm")


def test_more_samples_than_memory_are_refused():
    with pytest.raises(ValueError, match=r"need 1000000\.0 GB"):
        images.allocate(10**9, torch.empty(1000, 1000, dtype=torch.uint8))


def test_large_files_keep_their_order_across_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    paths = [save(noise(seed, (48, 48)), tmp_path / f"{seed}.png") for seed in range(12)]
    assert torch.equal(load_images(paths, Preprocess("photo", 16)) * 255, torch.stack([read(path) for path in paths]))

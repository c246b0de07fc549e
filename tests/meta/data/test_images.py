import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from dcn_meta.data import Preprocess, images, load_images
from support.images import noise, save


def read(path, size=16, version=2):
    return load_images([path], Preprocess("photo", size, version=version))[0] * 255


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
        ("8-in-16.png", Image.fromarray(GREYS.astype(np.uint16))),
        ("10-in-16.png", Image.fromarray(np.rint(GREYS * (1023 / 255)).astype(np.uint16))),
        ("12-in-16.tif", Image.fromarray(np.rint(GREYS * (4095 / 255)).astype(np.uint16))),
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


def test_version_1_takes_the_central_square(tmp_path):
    wide = Image.new("RGB", (48, 16))
    wide.paste(noise(0, (16, 16)), (16, 0))
    assert torch.equal(read(save(wide, tmp_path / "a.png"), 16, 1), read(save(noise(0, (16, 16)), tmp_path / "b.png")))


@pytest.mark.parametrize("size", [(160, 90), (160, 40), (40, 160)])
def test_the_edges_of_a_long_picture_count_and_keep_their_shape(tmp_path, size):
    for corner in ((0, 0), (size[0] - 20, size[1] - 20)):
        image = Image.new("RGB", size)
        image.paste(Image.new("RGB", (20, 20), "red"), corner)
        rows, columns = (read(save(image, tmp_path / "a.png"), 32)[0] > 200).nonzero().T
        assert len(rows.unique()) == len(columns.unique()) == 4


@pytest.mark.parametrize("version", [1, 2])
def test_a_thin_strip_is_read(tmp_path, version):
    assert read(save(noise(0, (1, 5000)), tmp_path / "thin.png"), 16, version).shape == (3, 16, 16)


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


def strokes(ink, background, mode="RGB"):
    image = Image.new(mode, (56, 56), background)
    ImageDraw.Draw(image).line([(10, 8), (44, 20), (16, 48)], ink, 4)
    return image


@pytest.mark.parametrize("hidden", [0, 255])
def test_white_strokes_on_transparency_show_on_black(tmp_path, hidden):
    path = save(strokes("white", (hidden, hidden, hidden, 0), "RGBA"), tmp_path / "a.png")
    assert torch.equal(read(path), read(save(strokes("white", "black"), tmp_path / "b.png")))


@pytest.mark.parametrize("image", [strokes("white", (0, 0, 0, 0), "RGBA"), Image.fromarray(GREYS.astype(np.uint16))])
def test_version_1_names_a_picture_that_it_would_read_as_blank(tmp_path, image):
    with pytest.raises(ValueError, match=r"a\.png is blank as this model was trained to read it"):
        read(save(image, tmp_path / "a.png"), version=1)


@pytest.mark.parametrize(
    "image",
    [strokes("white", "black"), strokes("white", "#333"), strokes("black", "#999"), strokes("white", 0, "RGBA")],
)
def test_an_omniglot_run_sees_the_same_ink_on_any_background(tmp_path, image):
    paths = [save(image, tmp_path / "a.png"), save(strokes("black", "white"), tmp_path / "b.png")]
    found, expected = load_images(paths, Preprocess("omniglot", 28))
    assert expected.mean() < 0.2
    assert (found - expected).abs().mean() < 0.005


def deep_colour_png(values):
    """Pillow does not write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.dstack([values] * 3))
    chunks = (b"IHDR" + struct.pack(">2I5B", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def test_16_bit_colour_is_right_or_refused(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(deep_colour_png(GREYS.astype(int) * 257))
    torch.testing.assert_close(read(path), torch.tensor(GREYS).float().expand(3, 16, 16))
    for scale in (1, 4, 16):
        path.write_bytes(deep_colour_png(GREYS.astype(int) * scale))
        with pytest.raises(ValueError, match=r"a\.png: its 16-bit colours are all nearly black"):
            read(path)


@pytest.mark.parametrize("tag", [(0x0131, 3, 7), (0x0131, 11, 7), (0x011A, 2, 0x41), (0x8769, 4, 9999)])
def test_a_wrongly_typed_exif_tag_does_not_stop_a_photo_being_read_upright(tmp_path, tag):
    entries = [struct.pack("<HHII", number, kind, 1, value) for number, kind, value in ((0x0112, 3, 6), tag)]
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + b"".join(entries) + bytes(4)
    upright = GREY.resize((64, 48)).convert("RGB")
    turned = save(upright.transpose(Image.Transpose.ROTATE_90), tmp_path / "a.jpg", exif=exif)
    assert (read(turned) - read(save(upright, tmp_path / "upright.png"))).abs().max() < 5


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_pillows(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    with Image.open(path := save(noise(0), tmp_path / "a.png", exif=exif)) as image:
        assert torch.equal(read(path), read(save(ImageOps.exif_transpose(image), tmp_path / "b.png")))


def test_heic_is_read_through_its_extra(tmp_path, monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    picture = GREY.resize((64, 48)).convert("RGB")
    heif.from_pillow(picture).save(path := tmp_path / "phone.HEIC", quality=100)
    Image.init()
    monkeypatch.setattr(Image, "OPEN", {name: opener for name, opener in Image.OPEN.items() if name != "HEIF"})
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "pillow_heif", None)
        with pytest.raises(ValueError, match=r"phone\.HEIC: HEIC needs the `heic` extra"):
            read(path)
    assert (read(path) - read(save(picture, tmp_path / "a.png"))).abs().max() < 5

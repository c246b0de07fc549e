import copy
import hashlib
import http.server
import threading
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from dcn_meta.data import Omniglot, load_images, omniglot, preprocess
from support.episodes import nearest_accuracy, same_episodes


@pytest.fixture(scope="module")
def root(shared):
    return shared / "data/omniglot"


@pytest.fixture(scope="module")
def vinyals(root):
    return Omniglot(root)


@pytest.fixture(scope="module")
def lake(root):
    return Omniglot(root, "lake")


@pytest.fixture(scope="module")
def identify(vinyals):
    """Maps images `[T, N, 1, 28, 28]` to lists of (character, row, quarter turns + 4 if mirrored), by their pixels."""
    pixels = vinyals._samples.numpy()
    known = {pixels[row].tobytes(): (name, row) for name, rows in vinyals._groups.items() for row in rows}

    def one(image):
        upright = [np.rot90(image, -turn, (1, 2)) for turn in range(4)]
        keys = [each.tobytes() for each in (*upright, *(each[..., ::-1] for each in upright))]
        return next((*known[key], turn) for turn, key in enumerate(keys) if key in known)

    return lambda x: [[one(image) for image in task] for task in (x * 255).round().byte().numpy()]


def changed(data, **settings):
    data = copy.copy(data)
    vars(data).update(settings)
    return data


def alphabets(names):
    return {name.split("/")[0] for name in names}


def test_splits_have_the_published_sizes_and_do_not_overlap(root, vinyals, lake, identify):
    shuffled = Omniglot(root, "random")
    for data, sizes in ((vinyals, [1028, 172, 423]), (shuffled, [1100, 100, 423]), (lake, [792, 172, 659])):
        assert [len(data.classes[split]) for split in ("train", "val", "test")] == sizes
        assert len(set().union(*data.classes.values())) == 1623
        for split, names in data.classes.items():
            drawn = {name for task in identify(data.episodes(split).batch(0, 60).query_x) for name, _, _ in task}
            assert len(drawn) > 60
            assert drawn <= set(names)
    assert alphabets(vinyals.classes["train"]) & alphabets(vinyals.classes["test"]) == {"Gurmukhi"}
    assert alphabets(vinyals.classes["val"]) == {
        "Armenian",
        "Bengali",
        "Early_Aramaic",
        "Hebrew",
        "Mkhedruli_(Georgian)",
    }
    with zipfile.ZipFile(root / "images_evaluation.zip") as archive:
        assert alphabets(lake.classes["test"]) == {name.split("/")[1] for name in archive.namelist()} - {""}
    assert len(alphabets(shuffled.classes["test"])) > 45


@pytest.mark.parametrize(
    ("split", "turn_test", "mirror", "turns"),
    [("train", False, False, 4), ("train", False, True, 8), ("val", False, True, 1), ("test", True, True, 4)],
)
def test_a_label_is_one_character_in_one_turn(vinyals, identify, split, turn_test, mirror, turns):
    episodes = changed(vinyals, turn_test=turn_test, mirror=mirror).episodes(split, shots=8, queries=12).batch(0, 10)
    images = identify(torch.cat((episodes.support_x, episodes.query_x), 1))
    for task, labels in zip(images, torch.cat((episodes.support_y, episodes.query_y), 1).tolist(), strict=True):
        assert len(set(task)) == 100
        assert len({(label, name, turn) for label, (name, _, turn) in zip(labels, task, strict=True)}) == 5
    assert {turn for task in images for _, _, turn in task} == set(range(turns))


def test_lake_tests_within_an_alphabet(lake, identify):
    def spread(split):
        return [
            alphabets(name for name, _, _ in t) for t in identify(lake.episodes(split, ways=20).batch(0, 150).query_x)
        ]

    tasks = spread("test")
    assert {len(task) for task in tasks} == {1}
    assert len(set().union(*tasks)) == 20
    assert min(map(len, spread("train"))) > 1


def test_a_share_of_training_episodes_stays_in_one_alphabet(root, vinyals, identify):
    harder = changed(vinyals, alphabet_share=0.3)
    tasks = identify(harder.episodes("train").batch(0, 600).query_x)
    within = [names for task in tasks if len(names := alphabets(name for name, _, _ in task)) == 1]
    assert len(within) / len(tasks) == pytest.approx(0.3, abs=0.05)
    assert set().union(*within) == alphabets(vinyals.classes["train"])
    for split, ways in (("val", 5), ("test", 5), ("train", 60)):  # no alphabet has 60 characters
        assert same_episodes(*(data.episodes(split, ways=ways).batch(0, 20) for data in (harder, vinyals)))
    with pytest.raises(ValueError, match="alphabet_share must be from 0 to 1, not 50"):
        Omniglot(root, alphabet_share=50)


def test_evaluation_does_not_leak_the_label(vinyals):
    alike = changed(vinyals, _samples=vinyals._samples[:1].expand(32_460, -1, -1, -1), shift=2)
    for split in ("val", "test"):
        assert nearest_accuracy(alike.episodes(split).batch(0, 200)) == pytest.approx(0.2)
    assert nearest_accuracy(vinyals.episodes("test").batch(0, 200)) > 0.35


def test_shifts_move_training_images_only(vinyals):
    shifted = changed(vinyals, shift=2)
    assert same_episodes(shifted.episodes("test").batch(0, 4), vinyals.episodes("test").batch(0, 4))
    plain, moved = (data.episodes("train").batch(0, 60).query_x.flatten(0, 2) for data in (vinyals, shifted))
    windows = torch.nn.functional.pad(plain, (2,) * 4).unfold(1, 28, 1).unfold(2, 28, 1).flatten(1, 2)
    matches = (windows == moved[:, None]).flatten(2).all(2)
    assert matches.any(1).all()
    assert matches.any(0).all()


def test_pixels_are_lanczos_with_ink_one(root, vinyals, identify, tmp_path):
    with zipfile.ZipFile(root / "images_evaluation.zip") as archive:
        path = archive.extract("images_evaluation/Angelic/character01/0965_01.png", tmp_path)
    with Image.open(path) as image:
        expected = 1 - np.float32(image.convert("L").resize((28, 28), Image.Resampling.LANCZOS)) / 255
    x = load_images([path], vinyals.preprocess)
    torch.testing.assert_close(x[0, 0], torch.from_numpy(expected))
    assert identify(x[None])[0][0][::2] == ("Angelic/character01", 0)
    assert x.mean() < 0.3


def test_a_second_start_decodes_nothing(root, vinyals, monkeypatch):
    monkeypatch.delattr(preprocess, "decode")
    assert same_episodes(Omniglot(root).episodes("train").batch(0, 4), vinyals.episodes("train").batch(0, 4))


def test_unpacked_folders_equal_archives_and_must_be_complete(root, tmp_path, monkeypatch):
    for part, alphabet in (("images_background", "Hebrew"), ("images_evaluation", "Keble")):
        with zipfile.ZipFile(root / f"{part}.zip") as archive:
            archive.extractall(tmp_path, [name for name in archive.namelist() if alphabet in name])
    whole = Omniglot(root)
    with pytest.raises(ValueError, match="has 22 characters, but Omniglot's images_background has 964"):
        Omniglot(tmp_path)
    monkeypatch.setattr(omniglot, "_CHARACTERS", {"images_background": 22, "images_evaluation": 26})
    unpacked = Omniglot(tmp_path)
    for name, rows in unpacked._groups.items():
        assert torch.equal(unpacked._samples[rows], whole._samples[whole._groups[name]])
    next((tmp_path / "images_evaluation/Keble/character03").iterdir()).unlink()
    with pytest.raises(ValueError, match=r"Keble/character03 .* has 19 drawings"):
        Omniglot(tmp_path)


def test_impossible_episodes_are_refused(vinyals, lake):
    with pytest.raises(ValueError, match=r"class '.*/character01' has 20 samples, but an episode needs 22"):
        vinyals.episodes("train", shots=11)
    with pytest.raises(ValueError, match="val split has 172 classes, but 200-way"):
        vinyals.episodes("val", ways=200)
    with pytest.raises(ValueError, match="largest alphabet of the test split has 47 characters, but 50-way"):
        lake.episodes("test", ways=50)


def test_a_wrong_folder_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds images_background\.zip or images_background/"):
        Omniglot(tmp_path)
    (tmp_path / "images_background.zip").write_text("<html>")
    with pytest.raises(ValueError, match=r"images_background\.zip is neither a folder nor a readable zip"):
        Omniglot(tmp_path)


ARCHIVE = b"PK" + bytes(range(256)) * 8


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Stands in for the official host, where `ARCHIVE` has the official checksum."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            status, body, length = server.reply
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        monkeypatch.setenv("DCN_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(omniglot, "URL", f"http://127.0.0.1:{server.server_port}")
        checksum = f"md5:{hashlib.md5(ARCHIVE).hexdigest()}"
        monkeypatch.setattr(omniglot, "ARCHIVES", dict.fromkeys(omniglot.ARCHIVES, checksum))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, b"<html>Sign in</html>", 20), "checksum"),
        ((200, ARCHIVE[:99], 99), "checksum"),
        ((200, ARCHIVE[:99], len(ARCHIVE)), "IncompleteRead|checksum"),
        ((404, b"", 0), "404"),
    ],
    ids=["html", "truncated", "dropped", "missing"],
)
def test_a_bad_download_is_not_kept(server, tmp_path, reply, cause):
    server.reply = reply
    with pytest.raises(ValueError, match=rf"^cannot download .*images_background\.zip: .*({cause}).*$"):
        Omniglot()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_download_is_kept_until_it_is_damaged(server):
    server.reply = (200, ARCHIVE, len(ARCHIVE))
    folder = omniglot.download()
    omniglot.download()
    assert server.requests == ["/images_background.zip", "/images_evaluation.zip"]
    (folder / "images_evaluation.zip").write_text("<html>")
    assert (omniglot.download() / "images_evaluation.zip").read_bytes() == ARCHIVE


def test_lake_trains_within_an_alphabet_in_one_pose(lake, identify):
    source = changed(lake, alphabet_share=1.0, mirror=True).episodes("train", ways=20)
    tasks = identify(source.batch(0, 60).support_x)
    assert all(len(alphabets(name for name, _, _ in task)) == 1 for task in tasks)
    assert all(len({name for name, _, _ in task}) == 20 for task in tasks)
    poses = [{pose for _, _, pose in task} for task in tasks]
    assert {len(each) for each in poses} == {1}
    assert set().union(*poses) == set(range(8))


def test_distortion_changes_only_training_images_and_keeps_them_recognisable(vinyals):
    distorted = changed(vinyals, distort=0.1)
    assert same_episodes(*(data.episodes("test").batch(0, 4) for data in (vinyals, distorted)))
    plain, bent = (
        data.episodes("train").batch(0, 20).support_x.flatten(0, 1).flatten(1) for data in (vinyals, distorted)
    )
    assert ((plain - bent).abs().amax(1) > 0.1).all()
    assert (torch.cdist(bent, plain).argmin(1) == torch.arange(100)).float().mean() > 0.9


@pytest.mark.parametrize("options", [{"distort": 0.5}, {"distort": -0.1}, {"resolution": 0}, {"resolution": 106}])
def test_bad_image_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Omniglot(**options)

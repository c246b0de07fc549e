import shutil
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from dcn_meta.data import backbone
from support.images import noise, numbered, save, write_classes

COLOURS = {"[bold]red": (255, 0, 0), "grün": (0, 255, 0), "blue\x1b[2J": (0, 0, 255)}


def train(dcn, options=""):
    for n in range(12):
        save(noise(n), Path(f"photos/c{n // 2}/{n}.png"))
    dcn("train folder --data photos --ways 2 --size 16 --steps 2 --tasks 2 --out run", options)
    shutil.rmtree("photos")


def examples(colours):
    """Uneven support folders, and a query for each."""
    for shots, (name, colour) in enumerate(colours.items(), 1):
        for n in range(shots):
            save(Image.new("RGB", (20 + n, 20 + n), colour), Path("support", name, f"{n}.PNG"))
    return [save(Image.new("RGB", (9, 9), colour), Path(f"q{n}.jpg")) for n, colour in enumerate(colours.values())]


def test_the_default_method_names_images_among_any_number_of_uneven_classes(dcn):
    train(dcn)
    queries = examples(COLOURS)
    answers = dcn("predict run --support support --json", *queries).json
    assert [(a["file"], a["label"]) for a in answers] == list(zip(map(str, queries), COLOURS, strict=True))
    for answer in answers:
        assert set(answer["probabilities"]) == set(COLOURS)
        assert sum(answer["probabilities"].values()) == pytest.approx(1)
    (line,) = dcn("predict run --support support q0.jpg").out.splitlines()
    assert line.startswith("q0.jpg: [bold]red ")
    assert "blue\\x1b[2J" in line


def test_an_answer_does_not_depend_on_the_other_images(dcn):
    train(dcn, "--method dcn --transductive")
    queries = examples({"red": (255, 0, 0), "grey": (99, 99, 99)})
    (alone,) = dcn("predict run --support support --json", queries[1]).json
    together = dcn("predict run --support support --json", *queries * 40).json
    for answer in (together[1], together[-1]):
        assert answer["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-5)


def test_a_method_with_fixed_ways_names_one_without(dcn):
    train(dcn, "--method maml")
    message = dcn.refuses("predict run --support support", *examples(COLOURS))
    assert all(part in message for part in ("exactly 2 classes", "not 3", "--method proto"))


def test_bad_input_gives_one_line(dcn):
    train(dcn)
    examples(COLOURS)
    Path("broken.jpg").write_bytes(b"<html>")
    assert "broken.jpg" in dcn.refuses("predict run --support support q0.jpg broken.jpg")
    assert "missing.jpg" in dcn.refuses("predict run --support support missing.jpg")
    assert "nowhere" in dcn.refuses("predict run --support nowhere q0.jpg")
    dcn("train blobs --steps 1 --tasks 2 --out plane")
    assert "not on images" in dcn.refuses("predict plane --support support q0.jpg")
    assert "--backbone" in dcn.refuses("predict --support support q0.jpg q1.jpg")
    assert "name the images" in dcn.refuses("predict run --support support")
    assert "not both" in dcn.refuses("predict run --backbone resnet18 --support support q0.jpg")
    assert "--snapshot" in dcn.refuses("predict --backbone resnet18 --snapshot best --support support q0.jpg")


def test_running_out_of_memory_advises_only_what_predict_has(dcn, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA out of memory")

    monkeypatch.setattr(backbone, "Backbone", fail)
    message = dcn.refuses("predict --backbone large --support support", *examples(COLOURS))
    assert "out of memory" in message
    assert "--chunks" not in message


@pytest.mark.parametrize("classes", [2, 200])
def test_a_backbone_alone_takes_any_number_of_classes(dcn, small_backbone, classes):
    for number, name in enumerate(numbered(classes, 1)):
        write_classes(Path("support"), {name: 1 + (number == 1)}, noise(number, (4, 4)))
    queries = [save(noise(number, (4, 4)), Path(f"{number}.png")) for number in (1, classes - 2)]
    answers = dcn("predict --support support --json --backbone", small_backbone, *queries).json
    assert [(a["label"], a["known"]) for a in answers] == [("c01", True), (f"c{classes - 2:02}", True)]
    assert len(answers[0]["probabilities"]) == classes


def test_a_pretrained_backbone_names_photos_and_flags_strangers(dcn, shared, request):
    pytest.importorskip("timm")
    request.addfinalizer(backbone.load_backbone.cache_clear)
    classes, members = ["Banana", "Kiwi", "Oatly-Oat-Milk"], []
    with zipfile.ZipFile(shared / "data/grocery/grocery84.zip") as archive:
        for label in classes:
            names = sorted(name for name in archive.namelist() if f"/{label}/" in name)
            archive.extractall("support", names[::9][:5])
            members.append(Path(archive.extract(names[4], "members")))
    with zipfile.ZipFile(shared / "data/cifar-fs/cifar-fs.zip") as archive:
        strangers = [Path(archive.extract(name)) for name in sorted(archive.namelist())[::12_000]]
    command = "predict --backbone resnet18.a1_in1k --support support"
    answers = dcn(command, "--json", *members, *strangers).json
    assert [answer["label"] for answer in answers[:3]] == classes
    assert [answer["known"] for answer in answers] == [True] * 3 + [False] * len(strangers)
    assert dcn(command, strangers[0]).out.startswith(f"{strangers[0]}: none of these (nearest: ")

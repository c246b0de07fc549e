import shutil
from pathlib import Path

import pytest
from PIL import Image

from support.images import noise, save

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
            save(Image.new("RGB", (20 + n, 30), colour), Path("support", name, f"{n}.PNG"))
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

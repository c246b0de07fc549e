import json
import sys
from pathlib import Path

import pytest

from dcn_meta import prediction
from dcn_meta.data import Preprocess, photos
from support.images import noise, save
from support.runs import python

NAMES = ['[bold]a"b', "grün", "z\x1b"]

STANDALONE = """
import json, sys
path, *files = sys.argv[1:]
sys.modules.update(dict.fromkeys(["dcn_meta", "dcn_kernels", "timm"] + ["torch"] * path.endswith(".onnx")))
"""
RUN_FILE = """
import numpy as np
from PIL import Image, ImageOps

if path.endswith(".onnx"):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    about = json.loads(session.get_modelmeta().custom_metadata_map["classifier.json"])
    run = lambda x: session.run(None, {"pictures": x})
else:
    import torch

    extra = {"classifier.json": ""}
    module = torch.export.load(path, extra_files=extra).module()
    about = json.loads(extra["classifier.json"])
    run = lambda x: module(torch.from_numpy(x))
how = about["picture"]
pictures = []
for file in files:
    image, frame = Image.open(file).convert(how["mode"]), (tuple(how["size"]), Image.Resampling[how["resample"]])
    if how["fit"] == "pad":
        pictures.append(ImageOps.pad(image, *frame, tuple(how["color"])))
    else:
        pictures.append(ImageOps.fit(image, *frame) if how["fit"] == "crop" else image.resize(*frame))
rows = [row for batch in (pictures[:1], pictures[1:]) for row in zip(*run(np.stack(batch)))]
answers = [{"known": bool(known), "probabilities": dict(zip(about["classes"], p.tolist()))} for p, known in rows]
"""


def queries():
    for n in range(8):
        save(noise(n, (6 + n, 9)), Path("support", NAMES[n % 3], f"{n}.png"))
    others = [noise(20, (30, 11)), noise(21, (2, 2)), noise(0, (1, 1))]
    return [Path("support", NAMES[1], "1.png"), *(save(image, Path(f"{n}.png")) for n, image in enumerate(others))]


def assert_same_answers(dcn, source, out, alone=False):
    files = queries()
    expected = dcn("predict", *source, "--support support --json", *files).json
    assert dcn("export", *source, "--support support --out", out).err == ""
    if alone:
        result = python("-c", STANDALONE + RUN_FILE + "print(json.dumps(answers))", out, *files)
        assert result.returncode == 0, result.stderr
        found = json.loads(result.stdout)
    else:
        exec(RUN_FILE, namespace := {"json": json, "path": out, "files": files})
        found = namespace["answers"]
    assert len({answer["probabilities"]["grün"] for answer in expected}) > 1
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["probabilities"] == pytest.approx(theirs["probabilities"], abs=1e-4)
        assert ours["known"] == theirs["known"]


def needs(out):
    if out.endswith(".onnx"):
        pytest.importorskip("onnxscript")
        pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("out", ["a.onnx", "a.pt2"])
def test_a_backbones_file_answers_as_predict_does_without_this_package(dcn, small_backbone, out):
    needs(out)
    assert_same_answers(dcn, ["--backbone", small_backbone], out, alone=True)
    assert [path.name for path in Path().glob("a.*")] == [out]
    assert prediction.__path__[0].encode() not in Path(out).read_bytes()


def train(dcn, *options):
    for n in range(18):
        save(noise(n), Path(f"photos/c{n // 2}/{n}.png"))
    dcn("train folder --data photos --ways 3 --steps 2 --tasks 2 --out run", *options)


SLOW = pytest.mark.slow
KINDS = {"padded": Preprocess.for_photos(16), "cropped": Preprocess("photo", 16), "ink": Preprocess("omniglot", 16)}


@pytest.mark.parametrize(
    ("method", "kind", "out"),
    [
        ("proto", "ink", "a.onnx"),
        ("dcn", "padded", "a.onnx"),
        ("lgm", "cropped", "a.pt2"),
        *(
            pytest.param(method, "padded", out, marks=SLOW)
            for method in ("proto", "matching", "lgm", "maml", "leo")
            for out in ("a.onnx", "a.pt2")
        ),
        pytest.param("dcn", "padded", "a.pt2", marks=SLOW),
    ],
)
def test_a_run_on_pixels_exports(dcn, monkeypatch, method, kind, out):
    needs(out)
    monkeypatch.setattr(photos.Preprocess, "for_photos", lambda *_: KINDS[kind])
    train(dcn, "--no-augment --method", method)
    assert_same_answers(dcn, ["run"], out)


@pytest.mark.parametrize(
    "method", ["proto", *(pytest.param(method, marks=SLOW) for method in ("matching", "lgm", "dcn", "maml", "leo"))]
)
def test_a_run_on_features_exports_with_its_backbone(dcn, small_backbone, method):
    needs("a.onnx")
    train(dcn, "--method", method, "--backbone", small_backbone)
    assert_same_answers(dcn, ["run"], "a.onnx")


def test_bad_input_is_refused_before_any_work(dcn, monkeypatch):
    command = "export --backbone none --support nowhere --out"
    assert ".pt2 or .onnx" in dcn.refuses(command, "a.pt")
    assert "missing does not exist" in dcn.refuses(command, "missing/a.pt2")
    assert "--backbone" in dcn.refuses("export --support nowhere --out a.pt2")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "`onnx` extra" in dcn.refuses(command, "a.onnx")

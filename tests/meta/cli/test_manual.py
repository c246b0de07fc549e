"""The shell examples of the manual's pages on the command, at tiny sizes."""

import re
from pathlib import Path

import pytest
import torch

from dcn_meta.data import backbone
from dcn_meta.training import saved
from dcn_meta.training.folder import RunFolder
from support.images import noise, numbered, save, write_classes
from support.runs import assert_same_run, free_port, python

DOCS = Path(__file__).parents[3] / "docs"
SMALLER = {"train": " --steps 3 --tasks 2", "eval": " --episodes 2"}


@pytest.fixture(autouse=True)
def _small_ensembles(monkeypatch):
    monkeypatch.setattr(saved, "_CHOICE_EPISODES", 2)


def examples(page):
    blocks = re.findall(r"```sh\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    return "".join(blocks).splitlines()


def follow(dcn, page):
    for line in examples(page):
        program, command, *rest = line.split()
        assert program == "dcn"
        assert "omniglot" not in rest or "--data" in rest
        result = dcn(command, *rest, SMALLER.get(command, ""))
        assert result.out
    return result


def test_cli(dcn):
    pytest.importorskip("matplotlib")
    assert "shots=10" in follow(dcn, "cli.md").out


def test_training(dcn, shared):
    Path("omniglot").symlink_to(shared / "data/omniglot")
    follow(dcn, "training.md")
    protocol = {"dataset": "omniglot", "split": "vinyals", "turn_test": False, "ways": 20, "network": "conv6"}
    assert dcn("eval runs/dcn6 --episodes 1 --json").json.items() >= protocol.items()


def test_own_images(dcn, monkeypatch, request):
    timm = pytest.importorskip("timm")
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    model = timm.create_model("test_resnet", num_classes=0)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)
    request.addfinalizer(backbone.load_backbone.cache_clear)
    write_classes(Path("photos"), numbered(15, 6))
    write_classes(Path("examples"), {"kiwi": 1, "lime": 3})
    save(noise(0), Path("examples/plum/0.png"))
    save(noise(0), Path("query.jpg"), format="PNG")
    follow(dcn, "own-images.md")
    (answer,) = dcn(examples("own-images.md")[0].removeprefix("dcn")).json
    (code,) = re.findall(r"```py\n(.*?)```", (DOCS / "own-images.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(code, exported := {})
    assert (answer["label"], answer["known"]) == (exported["label"], exported["known"][0]) == ("plum", True)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no distributed package")
def test_two_ranks_equal_one_process_with_two_chunks(dcn):
    smaller = " --steps 6 --tasks 5 --snapshots 2 --set val_episodes=3"
    two, one = (
        line.replace("29500", str(free_port())).split()[1:] + smaller.split() for line in examples("distributed.md")
    )
    assert two[two.index("--master-addr") + 1] == "127.0.0.1"
    result = python("-m", "torch.distributed.run", *two)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("After 6 steps") == 1
    dcn(*one)
    assert "moments" in RunFolder("runs/two").read_checkpoint().learner
    assert_same_run("runs/one", "runs/two", rtol=1e-6, atol=1e-7)
    for ours, theirs in zip(*(RunFolder(f"runs/{name}").read_metrics() for name in ("one", "two")), strict=True):
        assert {**ours, "seconds": 0} == pytest.approx({**theirs, "seconds": 0}, rel=1e-4)

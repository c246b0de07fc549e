"""A run reads its images as it did when it was trained."""

import zipfile

import pytest
import torch
from PIL import Image

from dcn_meta.training import datasets
from dcn_meta.training.recipes import resolve
from support.images import Unflagged, noise, save

CPU = torch.device("cpu")


@pytest.fixture
def archive(tmp_path):
    """With all that later versions read differently: a copy, a long picture, white on transparency, UTF-8 names."""
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for number, split in enumerate(("train", "val", "test") * 2):
            white = Image.new("RGBA", (84, 84), "white")
            white.putalpha(noise(number, (84, 84)).convert("L"))
            for row, image in enumerate((noise(0, (84, 84)), noise(number, (40, 10)), white)):
                content = save(image, tmp_path / "a.png").read_bytes()
                archive.writestr(Unflagged(f"{split}/{'äé猫'[number // 3]}{number}/{row}.png"), content)
    return tmp_path / "photos.zip"


def measure(name, archive, memory):
    chosen = {"data.name": name, "data.path": str(archive), "data.ways": 2, "data.queries": 1, "data.size": 16}
    settings = resolve(chosen).data
    task_set = datasets.open_data(settings, CPU, memory)
    batches = (datasets.episodes(task_set, settings, split, CPU).batch(0, 4).query_x for split in ("train", "test"))
    return [(x.flatten().double() * torch.arange(x.numel()).sin()).sum().item() for x in batches], task_set


@pytest.mark.parametrize(
    ("name", "fields", "released"),
    [
        ("folder", {"kind": "photo", "size": 16, "backbone": None}, [-0.2249, -3.4235]),
        ("miniimagenet", {"kind": "miniimagenet", "size": 84, "backbone": None}, [5.4274, -4.9304]),
    ],
)
def test_a_released_runs_episodes_are_what_release_0_1_drew(archive, name, fields, released):
    found, task_set = measure(name, archive, {"preprocess": fields, "classes": None})
    assert found == pytest.approx(released, abs=1e-3)
    assert task_set.classes["train"] == ["├ñ0", "├⌐3"]
    assert measure(name, archive, datasets.remember(task_set))[0] == found


@pytest.mark.filterwarnings("ignore:copies are left out")
@pytest.mark.parametrize("name", ["folder", "miniimagenet"])
def test_a_new_run_remembers_the_new_version(archive, name):
    found, task_set = measure(name, archive, None)
    memory = datasets.remember(task_set)
    assert (memory["preprocess"]["version"], task_set.classes["train"]) == (2, ["ä0", "é3"])
    assert measure(name, archive, memory)[0] == found

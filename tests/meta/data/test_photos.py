import contextlib
import dataclasses
import json
import os
import shutil
import unicodedata
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from dcn_meta.data import ImageFolder, MiniImageNet, Preprocess, load_images, load_support, preprocess
from dcn_meta.data.splits import default_splits
from support.episodes import nearest_accuracy, same_episodes
from support.images import Unflagged, codes, noise, numbered, save, write_classes


@pytest.fixture
def folder(tmp_path):
    """Twenty classes of 3 to 6 images."""
    return write_classes(tmp_path / "photos", {f"c{n:02}": 3 + n % 4 for n in range(20)})


def sample(data, split="test"):
    return data.episodes(split, shots=1, queries=2).batch(0, 60)


def write_splits(root, classes=5, count=3, image=None):
    for split in ("train", "val", "test"):
        write_classes(root / split, {f"{split}{n}": count for n in range(classes)}, image)
    return root


def test_splits_share_no_class_and_episodes_no_image(folder):
    data = ImageFolder(folder, size=4)
    assert [len(names) for names in data.classes.values()] == [10, 5, 5]
    assert len(set().union(*data.classes.values())) == 20
    for split, names in (*data.classes.items(), ("trainval", data.classes["train"] + data.classes["val"])):
        episodes = sample(data, split)
        classes, numbers = codes(torch.cat((episodes.support_x, episodes.query_x), 1))
        assert torch.equal(classes[:, 5:], classes[:, :5].gather(1, episodes.query_y))
        assert all(len(task.unique()) == 15 for task in classes * 10 + numbers)
        drawn = set(zip(classes.flatten().tolist(), numbers.flatten().tolist(), strict=True))
        assert drawn == {(int(name[1:]), n) for name in names for n in range(3 + int(name[1:]) % 4)}


def test_listing_order_clutter_and_zipping_change_nothing(folder, tmp_path, monkeypatch):
    expected = ImageFolder(folder, size=4)
    for junk in (".DS_Store", "c00/.DS_Store", "c00/._000.png", "c01/Thumbs.db", "c02/notes.txt", "cover.png"):
        (folder / junk).write_bytes(b"junk")
    for junk in (".ipynb_checkpoints/a.png", "c03/.thumbnails/a.png", "__MACOSX/c00/a.png"):
        save(noise(0), folder / junk)
    (folder / "c04/002.png").rename(folder / "c04/002.PNG")
    (tmp_path / "zipped").mkdir()
    archive = shutil.make_archive(tmp_path / "zipped/photos", "zip", tmp_path, "photos")
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: contextlib.nullcontext(list(scandir(path))[::-1]))
    for path in (folder, archive, tmp_path / "zipped"):
        data = ImageFolder(path, size=4)
        assert data.classes == expected.classes
        assert same_episodes(sample(data, "train"), sample(expected, "train"))


def test_saved_classes_hold_when_the_folder_grows(folder):
    before = ImageFolder(folder, size=4)
    write_classes(folder, {f"added{n}": 3 for n in range(20)})
    after = ImageFolder(folder, size=4, classes=json.loads(json.dumps(before.classes)))
    assert same_episodes(sample(after), sample(before))
    with pytest.raises(ValueError, match="class 'gone' of the test split is not in the data"):
        ImageFolder(folder, classes={"test": ["gone"]})


def test_split_folders_are_the_splits_and_may_not_overlap(tmp_path):
    assert ImageFolder(write_splits(tmp_path), size=4).classes["val"] == [f"val{n}" for n in range(5)]
    write_classes(tmp_path / "test", {"train3": 3})
    for load in (ImageFolder, MiniImageNet):
        with pytest.raises(ValueError, match="class 'train3' is in both the"):
            load(tmp_path)


def test_classes_may_be_called_train_and_test(folder):
    write_classes(folder, {"train": 3, "test": 3})
    assert {"train", "test", "c00"} <= set().union(*ImageFolder(folder, size=4).classes.values())


@pytest.mark.parametrize("split", ["train", "val", "test"])
@pytest.mark.parametrize("load", [MiniImageNet, lambda root: ImageFolder(root, 12, augment=True), ImageFolder])
def test_no_transform_leaks_the_label(tmp_path, load, split):
    """With one image in every class, a turn, flip, crop or tint shared within a class would score above chance."""
    source = load(write_splits(tmp_path, image=noise(0))).episodes(split, shots=1, queries=2)
    assert np.mean([nearest_accuracy(source.batch(n, 10)) for n in range(0, 40, 10)]) == pytest.approx(0.2, abs=0.06)


def test_the_leak_check_catches_a_rotation_per_class(tmp_path):
    """LGM-Net's released loader drew one of five angles for each class, and turned its queries by that angle too."""
    rotate = pytest.importorskip("torchvision.transforms.functional").rotate
    episodes = ImageFolder(write_splits(tmp_path, image=noise(0)), 12).episodes("test", queries=1).batch(0, 400)
    assert (episodes.query_x == episodes.support_x[0, 0]).all()
    turned = torch.stack([rotate(episodes.support_x[0, 0], 72 * n) for n in range(5)])
    angles = torch.randint(5, (400, 5))
    leaky = dataclasses.replace(episodes, support_x=turned[angles], query_x=turned[angles.gather(1, episodes.query_y)])
    assert nearest_accuracy(leaky) == pytest.approx(1 - 0.8**5, abs=0.03)
    assert nearest_accuracy(episodes) == pytest.approx(0.2)


def test_too_few_images_or_classes_are_refused_up_front(folder, tmp_path, monkeypatch):
    data = ImageFolder(folder, size=4)
    assert data.episodes("train").queries == 2
    with pytest.raises(ValueError, match=r"class 'c\d\d' has 3 samples, but an episode needs 4 \(1 shots \+ 3 queries"):
        data.episodes("trainval", queries=3)
    with pytest.raises(ValueError, match="the val split has 5 classes, but 6-way episodes need 6"):
        data.episodes("val", ways=6)
    monkeypatch.delattr(preprocess, "decode")
    with pytest.raises(ValueError, match=r"class 'c00' has 3 images, but an episode needs 4 .*; 5 in all"):
        ImageFolder(folder, min_images=4)
    with pytest.raises(ValueError, match=r"found 20 class folders in .*, but need 21: 7 each"):
        ImageFolder(folder, min_classes=7)
    (folder / "empty").mkdir()
    with pytest.raises(ValueError, match=r"class 'empty' has 0 images, but an episode needs 2"):
        ImageFolder(folder)
    with pytest.raises(ValueError, match="has no class folders"):
        ImageFolder(folder / "c00")
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        ImageFolder(tmp_path / "nowhere")


@pytest.mark.parametrize("name", ["bad.jpg", "phone.HEIC"])
def test_an_unreadable_image_is_named_and_not_skipped(folder, name):
    (folder / "c07" / name).write_text("<html>")
    with pytest.raises(ValueError, match=f"cannot read image .*c07.{name}"):
        ImageFolder(folder)


def test_links_are_followed_but_not_in_circles(folder, tmp_path):
    (folder / "linked").symlink_to(write_classes(tmp_path, {"elsewhere": 2}) / "elsewhere")
    assert "linked" in load_support(folder, Preprocess(size=4)).names
    (folder / "c00/back").symlink_to(folder)
    with pytest.raises(ValueError, match="back is a link to a folder that contains it"):
        ImageFolder(folder)


def test_an_uneven_support_folder_gives_names_and_labels(tmp_path):
    write_classes(tmp_path, {"Äpfel": 1, unicodedata.normalize("NFD", "café"): 3, "猫": 2})
    save(Image.new("RGB", (50, 31), (2, 9, 0)), tmp_path / "猫/more/big.PNG")
    x, y, names = load_support(tmp_path, Preprocess(size=8))
    assert (names, y.tolist(), x.shape) == (["café", "Äpfel", "猫"], [0, 0, 0, 1, 2, 2, 2], (7, 3, 8, 8))
    assert codes(x)[0].tolist() == [1, 1, 1, 0, 2, 2, 2]


def test_bad_support_folders_and_paths_are_refused(tmp_path):
    with pytest.raises(ValueError, match="one class folder, 'c00', but needs at least 2"):
        load_support(write_classes(tmp_path, numbered(1, 2)), Preprocess())
    (tmp_path / "dogs").mkdir()
    with pytest.raises(ValueError, match=r"class 'dogs' in .* has 0 images"):
        load_support(tmp_path, Preprocess())
    with pytest.raises(FileNotFoundError, match=r"a\.png does not exist"):
        load_images([tmp_path / "a.png"], Preprocess())
    with pytest.raises(ValueError, match=r"cannot read image .*dogs"):
        load_images([tmp_path / "dogs"], Preprocess())


@pytest.mark.parametrize("load", [ImageFolder, MiniImageNet])
def test_prediction_sees_what_evaluation_saw(tmp_path, load):
    data = load(write_splits(tmp_path, image=noise(0, (150, 111))))
    saved = Preprocess(**json.loads(json.dumps(dataclasses.asdict(data.preprocess))))
    expected = sample(data).query_x[0, 0]
    assert torch.equal(load_images([tmp_path / "test/test0/000.png"], saved)[0], expected)
    assert torch.equal(load_support(tmp_path / "test", saved).x[3], expected)


@pytest.fixture(scope="module")
def grocery(shared, tmp_path_factory):
    """Twenty photos from each of 18 classes, in both of miniImageNet's layouts."""
    folders, lists = tmp_path_factory.mktemp("folders"), tmp_path_factory.mktemp("lists")
    (lists / "images").mkdir()
    with zipfile.ZipFile(shared / "data/grocery/grocery84.zip") as archive:
        members = [name.split("/") for name in sorted(archive.namelist())]
        classes = sorted({parts[1] for parts in members})[::4]
        for split, labels in (("train", classes[:8]), ("val", classes[8:13]), ("test", classes[13:18])):
            rows = []
            for label in labels:
                (folders / split / label).mkdir(parents=True)
                for parts in [parts for parts in members if parts[1] == label][:20]:
                    for folder in (folders / split / label, lists / "images"):
                        (folder / parts[2]).write_bytes(archive.read("/".join(parts)))
                    rows.append(f"{parts[2]},{label}\n")
            (lists / f"{split}.csv").write_text("filename,label\n" + "".join(reversed(rows)))
    return folders, lists


def test_both_miniimagenet_layouts_give_the_same_episodes(grocery):
    by_folder, by_list = map(MiniImageNet, grocery)
    assert by_folder.classes == by_list.classes
    assert [len(names) for names in by_list.classes.values()] == [8, 5, 5]
    for split in ("train", "val", "test", "trainval"):
        episodes = by_list.episodes(split, shots=5).batch(3, 2)
        assert episodes.query_x.shape == (2, 75, 3, 84, 84)
        assert 0 <= episodes.query_x.min() < episodes.query_x.max() <= 1
        assert same_episodes(episodes, by_folder.episodes(split, shots=5).batch(3, 2))
    assert nearest_accuracy(by_list.episodes("test", shots=5).batch(0, 4)) > 0.3
    plain = MiniImageNet(grocery[0], augment=False)
    for split, augmented in (("train", True), ("trainval", True), ("val", False), ("test", False)):
        assert same_episodes(*(data.episodes(split).batch(0, 1) for data in (plain, by_folder))) != augmented


def test_miniimagenet_evaluation_equals_torchvision(grocery):
    tv = pytest.importorskip("torchvision.transforms.functional")
    path = next(grocery[1].glob("images/*.jpg"))
    with Image.open(path) as image:
        expected = tv.to_tensor(tv.center_crop(tv.resize(image, 100), 84))
    torch.testing.assert_close(load_images([path], Preprocess("miniimagenet"))[0], expected)


def test_the_whole_grocery_archive(shared):
    data = ImageFolder(shared / "data/grocery", size=16)
    assert [len(names) for names in data.classes.values()] == [52, 13, 16]
    assert nearest_accuracy(data.episodes("test", shots=5).batch(0, 20)) > 0.4


@pytest.mark.parametrize("start", [15, 20])
def test_classes_stay_in_their_splits_as_a_folder_grows(tmp_path, start):
    before = ImageFolder(write_classes(tmp_path, numbered(start, 2)), size=4).classes
    assert before == default_splits(numbered(start, 2), 5)
    for count in (start + 1, start + 2, 30, 50):
        after = ImageFolder(write_classes(tmp_path, numbered(count, 2)), size=4).classes
        assert all(set(before[split]) <= set(after[split]) for split in before)
        before = after
    assert [len(names) for names in after.values()] == [32, 8, 10]


def test_a_folder_that_loses_classes_keeps_its_splits_while_they_are_large_enough(folder):
    before = ImageFolder(folder, size=4).classes
    shutil.rmtree(folder / before["train"].pop())
    assert ImageFolder(folder, size=4).classes == before
    shutil.rmtree(folder / before["test"].pop())
    with pytest.warns(UserWarning, match="split anew"):
        assert [len(names) for names in ImageFolder(folder, size=4).classes.values()] == [8, 5, 5]


@pytest.mark.parametrize("load", [ImageFolder, MiniImageNet])
def test_a_copied_file_is_never_on_both_sides_of_a_split_or_a_task(tmp_path, load):
    original = save(noise(0), write_splits(tmp_path) / "train/train0/noise.png")
    expected = load(tmp_path)
    for copy in ("test/test1/a.png", "val/val1/a.png", "train/train0/z.png", "train/train1/a.png"):
        shutil.copy(original, tmp_path / copy)
    with pytest.warns(UserWarning, match=r"4 in all: .*z\.png' is the same file as .*noise\.png"):
        data = load(tmp_path)
    for split in data.classes:
        assert same_episodes(*(each.episodes(split, queries=2).batch(0, 4) for each in (data, expected)))


def test_copies_do_not_count_toward_a_classs_size(folder):
    for name in ("001.png", "002.png"):
        shutil.copy(folder / "c00/000.png", folder / "c00" / name)
    with pytest.warns(UserWarning, match="copies"), pytest.raises(ValueError, match="'c00' has 1 images that are not"):
        ImageFolder(folder)
    with pytest.warns(UserWarning, match="copies"):
        assert load_support(folder, Preprocess(size=4)).y.bincount()[0] == 1


def zipped(folder, path, rename):
    with zipfile.ZipFile(path, "w") as archive:
        for file in folder.rglob("*.png"):
            archive.writestr(Unflagged(rename(file.relative_to(folder).as_posix())), file.read_bytes())
    return path


@pytest.mark.parametrize("rename", [str, "./{}".format, "/all/{}".format, lambda name: ".\\" + name.replace("/", "\\")])
def test_a_zip_is_read_whichever_tool_wrote_it(tmp_path, rename):
    folder = write_classes(tmp_path / "photos", {"äpple": 2, "猫": 1})
    save(noise(0), folder / "__MACOSX/äpple/a.png")
    paths = (zipped(folder, tmp_path / "a.zip", rename), folder)
    found, expected = (load_support(path, Preprocess(size=4)) for path in paths)
    assert found.names == ["äpple", "猫"]
    assert torch.equal(found.x, expected.x)


def test_miniimagenet_at_its_final_size_is_used_as_it_is(tmp_path):
    data = MiniImageNet(write_splits(tmp_path, image=noise(0, (84, 84))))
    expected = torch.tensor(np.array(noise(0, (84, 84)))).permute(2, 0, 1) / 255
    torch.testing.assert_close(data.episodes("test", queries=1).batch(0, 1).query_x[0, 0], expected)
    assert data.episodes("train", queries=1).batch(0, 1).query_x.shape == (1, 5, 3, 84, 84)


@pytest.mark.parametrize("other", [ImageOps.mirror, lambda image: image.point(lambda value: value * 0.75)])
def test_augmentation_does_not_erase_a_mirrored_or_a_darker_class(tmp_path, other):
    ramp = Image.fromarray(np.tile(np.arange(90, 162, 3, dtype=np.uint8), (24, 1))).convert("RGB")
    write_classes(tmp_path, {"one": 4}, ramp)
    write_classes(tmp_path, {"other": 4}, other(ramp))
    data = ImageFolder(tmp_path, 24, augment=True, classes={"train": ["one", "other"]})
    episodes = data.episodes("train", ways=2).batch(0, 50)
    assert nearest_accuracy(episodes) == 1
    assert len(episodes.query_x[episodes.query_y == 0].unique(dim=0)) >= 10  # five shifts, mirrored or not

import pytest

from dcn_meta.data import MiniImageNet
from dcn_meta.data.layouts import csv_lists


@pytest.fixture
def root(tmp_path):
    (tmp_path / "images").mkdir()
    for name in "abcd":
        (tmp_path / f"images/{name}.jpg").touch()
    (tmp_path / "val.csv").write_text("filename,label\nc.jpg,cat\n")
    (tmp_path / "test.csv").write_text("filename,label\nd.jpg,dog\n")
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        "filename,label\na.jpg,bär\nb.jpg,bär",
        "\ufeffFilename;Label\r\nb.jpg;bär\r\n;\r\na.jpg;bär\r\n\r\n",
        'Training set\n\n,"label", filename\n0,"bär", a.jpg\n1,bär ,b.jpg\n',
        "filename\tlabel\ra.jpg\tbär\rb.jpg\tba\u0308r\r",
    ],
)
def test_lists_as_people_save_them(root, text):
    (root / "train.csv").write_bytes(text.encode())
    files, splits = csv_lists(root)
    assert splits == {"train": ["bär"], "val": ["cat"], "test": ["dog"]}
    assert [file.parts for file in files["bär"]] == [("a.jpg",), ("b.jpg",)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.jpg,x\n", "train.csv needs a header line"),
        (b"filename,label\na.jpg,b\xe4r\n", "train.csv is not UTF-8"),
        (b"filename,label\na.jpg,x\nb.jpg\n", "train.csv line 3: expected a filename and a label"),
        (b"filename,label\na.jpg,x,y\n", "train.csv line 2: expected a filename and a label"),
        (b"filename,label\nz.jpg,x\n", "train.csv line 2: 'z.jpg' is not an image in"),
        (b"filename,label\nd.jpg,x\n", "test.csv line 2: 'd.jpg' is also listed at .*train.csv line 2"),
        (b"filename,label\na.jpg,dog\n", "class 'dog' is in both the train and the test split"),
        (b"filename,label\n", "no classes for the train split"),
    ],
)
def test_bad_lists_are_refused(root, content, message):
    (root / "train.csv").write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        MiniImageNet(root)

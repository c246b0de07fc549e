"""The manual's Python examples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import dcn_kernels
import dcn_meta

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for example in EXAMPLE.findall(page.read_text()):
        exec(compile(example, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", EXAMPLE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_is_current():
    generated = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))["page"]()
    assert generated == (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), "run `make docs`"


@pytest.mark.parametrize("package", [dcn_kernels, dcn_kernels.nn, dcn_meta, dcn_meta.data], ids=lambda p: p.__name__)
def test_the_reference_has_every_public_name(package):
    documented = re.findall(r"^#+ `(?:\w+\.)*(\w+)`$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)
    assert set(package.__all__) <= set(documented)

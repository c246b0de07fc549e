"""The package as users install it, run from outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dcn_kernels.backends import cpu

ROOT = Path(__file__).parents[1]
USE = """
import sys, torch, dcn_kernels as dk
from dcn_meta.cli import main
assert dk.__file__.startswith(sys.argv.pop(1)), dk.__file__
print(dk.backend_info()["cpu"])
for _ in range(2):
    print(dk.firing_strengths(torch.tensor([0.25])).tolist())
main()
"""


def run(*command, cwd, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    for name in ("csrc", "dcn_kernels", "python"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info"))
    for name in ("README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    return folder


def install_and_train(what, tmp_path, *options, **environment):
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        site,
        *options,
        what,
        cwd=tmp_path,
        **environment,
    )
    arguments = ["train", "sinusoid", "--steps", 2, "--tasks", 2, "--set", "val_episodes=4", "--out", "run"]
    used = run(
        sys.executable, "-W", "always::RuntimeWarning", "-c", USE, site, *arguments, cwd=tmp_path, PYTHONPATH=str(site)
    )
    assert used.stdout.count("[0.25, 0.75]") == 2
    assert (tmp_path / "run" / "metrics.jsonl").exists()
    return used


@pytest.mark.slow
def test_without_a_compiler_it_says_so_once_and_runs_the_reference(checkout, tmp_path):
    used = install_and_train(checkout, tmp_path, "--no-build-isolation", CXX="no-such-compiler")
    assert used.stdout.startswith("missing")
    assert used.stderr.count("install a C++17 compiler") == 1


@pytest.mark.slow
def test_from_a_wheel_made_from_the_source_archive(checkout, tmp_path):
    run(sys.executable, "setup.py", "-q", "sdist", "-d", tmp_path, cwd=checkout)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", *tmp_path.glob("*.tar.gz"), cwd=tmp_path)
    assert install_and_train(*tmp_path.glob("*.whl"), tmp_path).stdout.startswith("available")


@pytest.mark.slow
def test_from_a_git_url(tmp_path):
    assert install_and_train(f"git+{ROOT.as_uri()}", tmp_path).stdout.startswith("available")


def test_nothing_ties_it_to_one_version_of_torch():
    binary = Path(cpu.native.__file__).read_bytes()
    assert b"libtorch" not in binary
    assert b"libc10" not in binary
    assert '"torch>=2.11",' in (ROOT / "pyproject.toml").read_text()


def test_the_kernels_need_only_torch_and_numpy(tmp_path):
    loaded = run(sys.executable, "-c", "import sys, dcn_kernels; print(*sys.modules)", cwd=tmp_path).stdout.split()
    assert not {"dcn_meta", "PIL", "rich", "safetensors", "triton", "typer", "torch._dynamo"} & set(loaded)
